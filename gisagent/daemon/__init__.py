"""The serving loop, its metrics, HTTP and the control socket."""
