"""What runs on a worker. A worker process imports neither asyncio nor numpy until a job does."""
