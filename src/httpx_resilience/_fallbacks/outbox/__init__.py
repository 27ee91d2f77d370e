"""Storing a write that its upstream did not take, and delivering it later.

The provider turns a request into a letter, and the intake commits it to a store. The
delivery loop claims letters that are due, and hands each to the courier.
"""
