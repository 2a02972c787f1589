"""Between the analyzers and the engine: text into tensors, work into jobs, and jobs to where they run."""
