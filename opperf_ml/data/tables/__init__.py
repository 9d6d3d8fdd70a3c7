"""Reading and writing CSV and Parquet, whatever their columns mean."""
