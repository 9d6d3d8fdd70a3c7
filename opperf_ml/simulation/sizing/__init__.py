"""Sizing: the fewest devices that serve some traffic within its targets, or the highest rate.

A *split* says how one server lies over devices. A *group* is the replicas of one server, which is
one replica unless several share their experts. A *choice* is a split with a number of groups and
their limits. A *trial* is a choice that a simulation has shown to meet the targets.

Choices are first screened on the busiest stretch of the traffic. The best are then confirmed on all
of it.
"""
