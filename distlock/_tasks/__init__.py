"""The policy of locked tasks (defer, skip, once and unique), independent of the task system.

An adapter builds a `Policy` for each task, subclasses `TaskRun`, and sends unique tasks with a
`ClaimRequest`. The state that must survive a requeue is stored in the message's headers.
"""
