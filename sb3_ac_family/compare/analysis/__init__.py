"""From stored runs to tables of scores, with their statistics within a task and across tasks."""
