# Three mixed cards. NVML, CUDA, DCGM and /dev each put them in another order.
format_version: 1
driver_version: "580.178.04"
dcgm: {version: "4.6.0", host_engine: true}
cards:
  - {model: gtx1080ti, bus_id: "0000:01:00.0", minor: 1, cuda_rank: 2, dcgm_id: 2}
  - {model: rtx4090, bus_id: "0000:41:00.0", minor: 2, cuda_rank: 0, dcgm_id: 1}
  - {model: rtx3090, bus_id: "0000:af:00.0", minor: 0, cuda_rank: 1, dcgm_id: 0}
