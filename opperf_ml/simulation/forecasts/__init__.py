"""What a new request would get on a replica, from what a router can see of it.

replay.py plays the replica's steps up to the request's first token. learning.py corrects the result
by measured requests, and replica_model.py holds the public class.
"""
