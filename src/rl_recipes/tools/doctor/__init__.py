"""`recipe doctor`: tries a job's machines with a small random model. docs/doctor.md lists the checks."""
