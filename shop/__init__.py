"""A small shop that cannot oversell, lose money or ship an order twice.

Two rules prevent deadlocks:

1. Locks are acquired in name order: cart, order, products, wallets. A `Lock` with several names
   sorts the names automatically.
2. Every lock is acquired before the transaction begins. Otherwise a waiter's transaction can hold
   a database lock that the lock's holder needs: on SQLite, the lock on the whole database.
"""
