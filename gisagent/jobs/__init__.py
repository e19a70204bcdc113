"""Recording a job: the recorder, the job client, launching, and DCGM groups."""
