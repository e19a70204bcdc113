"""The examples at the end of each command's help: what each is for, and its command line."""

EXAMPLES = {
    "gisagent": (
        ("Which GPU is which?", "gisagent list"),
        ("Run a program on a free GPU", "gisagent exec --free 1 -- python train.py"),
        ("Who is using the GPUs now?", "gisagent top"),
        ("What did my job do, and why was it slow?", "gisagent job run -- python train.py"),
        ("Are the GPUs healthy?", "gisagent health"),
        ("Try it on a machine with no GPU", "gisagent list --simulate"),
    ),
    "gisagent list": (
        ("Show all numbers of all GPUs", "gisagent list"),
        ("Show the numbers that process 4242 sees", "gisagent list --pid 4242"),
    ),
    "gisagent resolve": (
        ("Which nvidia-smi GPU is cuda:0?", "gisagent resolve --cuda 0 --to nvidia-smi"),
        ("Get UUIDs for CUDA_VISIBLE_DEVICES", "gisagent resolve --nvidia-smi 0,2 --to uuid"),
    ),
    "gisagent exec": (
        ("Run on nvidia-smi's GPU 2", "gisagent exec --nvidia-smi 2 -- python train.py"),
        ("Run on any two free GPUs", "gisagent exec --free 2 -- python train.py"),
        (
            "Wait for a free GPU with enough memory",
            "gisagent exec --free 1 --min-free-memory 20G --wait -- python train.py",
        ),
    ),
    "gisagent top": (
        ("Watch the GPUs until you press q", "gisagent top"),
        ("Print one frame", "gisagent top --once"),
    ),
    "gisagent job": (
        ("Record one command", "gisagent job run -- python train.py"),
        ("See what was recorded on this node", "gisagent job list"),
    ),
    "gisagent job run": (
        ("Record a training run", "gisagent job run --output runs -- python train.py"),
        ("Run it on a free GPU, and record it", "gisagent job run --free 1 -- python train.py"),
        ("Label one run of a sweep", "gisagent job run --label lr=0.1 -- python train.py"),
    ),
    "gisagent job start": (
        ("Record until `gisagent job stop nightly`", "gisagent job start nightly"),
        ("Record one GPU only", "gisagent job start nightly --nvidia-smi 1"),
    ),
    "gisagent job stop": (
        ("End the recording, and keep its report", "gisagent job stop nightly --output runs"),
    ),
    "gisagent job show": (("Show the report of Slurm job 4242", "gisagent job show 4242"),),
    "gisagent job list": (
        ("Include the records in the folder runs", "gisagent job list --output runs"),
    ),
    "gisagent report": (
        ("Show the jobs in a folder", "gisagent report runs"),
        ("Write a page with plots", "gisagent report runs --job 4242 -o report.html"),
        ("Compare the runs of a sweep", "gisagent report runs --by label:lr"),
    ),
    "gisagent run-stress": (
        ("Test all GPUs for ten minutes", "gisagent run-stress --duration 10m"),
        ("Hold cuda:0 at 250 W", "gisagent run-stress --cuda 0 --power 250"),
    ),
    "gisagent bench": (
        ("Measure all GPUs, and compare those of one model", "gisagent bench"),
        ("Measure one GPU, and keep the reports", "gisagent bench --nvidia-smi 0 --output runs"),
    ),
    "gisagent diag": (
        ("Take a quick look, also while jobs run", "gisagent diag --level 1"),
        ("Test a node after a repair", "gisagent diag --level 3 --expect-gpus 8"),
    ),
    "gisagent history": (
        ("Show the last 30 days", "gisagent history --since 30d"),
        ("Pack one card's evidence", "gisagent history --nvidia-smi 3 --bundle gpu3.tar.gz"),
    ),
    "gisagent serve": (
        ("Serve on http://127.0.0.1:9490", "gisagent serve"),
        ("Let Prometheus on another host connect", "gisagent serve --listen :9490"),
        ("Replace dcgm-exporter", "gisagent serve --dcgm-exporter-metrics --listen :9400"),
    ),
    "gisagent pause": (("Run this before `nvidia-smi --gpu-reset`", "gisagent pause"),),
    "gisagent resume": (("Run this after the reset", "gisagent resume"),),
    "gisagent health": (
        ("Check all GPUs", "gisagent health"),
        ("Forget a card's problems after a repair", "gisagent health --nvidia-smi 3 --clear"),
    ),
    "gisagent doctor": (("Find out why something does not work", "gisagent doctor"),),
    "gisagent capture": (
        ("Make a file to attach to a bug report", "gisagent capture --output node.yaml"),
    ),
    "gis": (
        ("Show the GPUs and their speeds", "gis --list"),
        ("Stress two GPUs at half load", "gis --nvidia-smi 0 1 --util 50"),
    ),
}
