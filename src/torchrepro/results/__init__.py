"""Read what a build or a test wrote: JUnit XML, logs, tracebacks, and the signatures that tell failures apart."""
