"""`@batched`: one hold and one transaction for the callers that wait for a lock."""
