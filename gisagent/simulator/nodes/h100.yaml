# One H100, passed through to a virtual machine, as recorded on a real one.
format_version: 1
driver_version: "580.178.04"
cards:
  - {model: h100, bus_id: "0000:00:06.0", module_id: 3}
