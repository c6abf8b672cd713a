"""Jobs, their queues and who runs them next. It knows no backend and no pickle."""
