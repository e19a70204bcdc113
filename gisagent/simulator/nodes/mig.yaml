# Two H200s split into MIG slices, beside a small card that has no MIG.
format_version: 1
driver_version: "580.178.04"
dcgm: {version: "4.6.0", host_engine: true}
cards:
  - {model: h200, bus_id: "0000:17:00.0", minor: 1, slices: [3g.71gb, 2g.35gb, 1g.18gb]}
  - {model: h200, bus_id: "0000:65:00.0", minor: 2, slices: [4g.71gb, 3g.71gb]}
  - {model: gtx1080ti, bus_id: "0000:b3:00.0", minor: 0}
