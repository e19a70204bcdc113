#!/bin/sh
# Stress every GPU of a partition, and compare the cards with one another.
#
#   burn-in.sh [--diag LEVEL] [--drained] PARTITION [MINUTES [FOLDER [OPTIONS OF gisagent...]]]
#
# It runs `gisagent run-stress`, or with --diag `gisagent diag`, where MINUTES is the load of level 4.
# --drained also tests the drained nodes that have no job left. Slurm lets only root do that.
# Each node gets an exclusive job of its own, so a busy or broken node holds up no other. FOLDER
# must be shared by the nodes. Give sbatch further options through its SBATCH_* variables.
# Exits 0 if every node passed, 1 if a GPU failed or is an outlier (see GISAGENT_OUTLIER_PERCENT),
# and else 3 if a node went untested.

set -u
usage() {
    echo "usage: $0 [--diag LEVEL] [--drained] PARTITION [MINUTES [FOLDER [OPTIONS...]]]" >&2
    exit 2
}
level='' drained=''
while :; do
    case ${1-} in
    --diag) case ${2-} in [1-4]) level=$2 && shift 2 ;; *) usage ;; esac ;;
    --drained) drained=yes && shift ;;
    -*) usage ;;
    *) break ;;
    esac
done
[ $# -ge 1 ] || usage
partition=$1 minutes=${2:-30} id=burn-in-$(date +%Y%m%d-%H%M%S)
folder=${3:-$id}
case $minutes in '' | 0* | *[!0-9]*) usage ;; esac
shift $(($# < 3 ? $# : 3))

# One line for each node that has GPUs: name, state, count.
nodes=$(sinfo --noheader --Node --partition="$partition" --format='%N %T %G' | awk '{
    gsub(/\([^)]*\)/, "", $3); count = 0
    for (i = split($3, kinds, ","); i; i--)
        if (kinds[i] ~ /^gpu:/) count += parts[split(kinds[i], parts, ":")]
    if (count) print $1, $2, count
}')
if [ -z "$nodes" ]; then
    echo "error: partition $partition has no node with GPUs. sinfo lists the partitions." >&2
    exit 2
fi
mkdir -p -- "$folder" && folder=$(cd -- "$folder" && pwd) || exit 2
case $level in
'') set -- run-stress --id "$id" --duration "${minutes}m" --output "$folder" "$@" ;;
4) set -- diag --id "$id" --duration "${minutes}m" --output "$folder" --level 4 "$@" ;;
*) set -- diag --id "$id" --level "$level" --output "$folder" "$@" ;;
esac
scratch=$(mktemp -d) || exit 3
results=$scratch/results
trap 'rm -rf "$scratch"' EXIT

stop() {
    scancel --user="$(id -u)" --name="$id"
    # A drained node's run is no job, so scancel does not reach it.
    for file in "$scratch"/*.pid; do
        [ -f "$file" ] && kill "$(cat "$file")"
    done
    exit 3
}
trap stop INT TERM HUP

# sbatch and srun exit 1 themselves, also for a job that was killed, so a failed GPU gets another code.
# shellcheck disable=SC2016
script='"${GISAGENT:-gisagent}" "$@"; status=$?; exit $((status == 1 ? 101 : status))'

in_a_job() {
    node=$1 count=$2
    shift 2
    printf '#!/bin/sh\n%s\n' "$script" |
        sbatch --wait --quiet --job-name="$id" --partition="$partition" --nodelist="$node" \
            --nodes=1 --exclusive --gres="gpu:$count" --time=$((minutes + 15)) --no-requeue \
            --output="$folder/%N.log" /dev/stdin "$@"
}

# Slurm gives a drained node to no job, but runs root's commands there without an allocation.
without_a_job() {
    node=$1
    shift 2
    # Without a job Slurm does not name the cluster, and records of different clusters do not merge.
    SLURM_CLUSTER_NAME=$(scontrol show config | awk '$1 == "ClusterName" { print $3 }')
    export SLURM_CLUSTER_NAME
    srun --no-allocate --nodelist="$node" sh -c "$script" sh "$@" </dev/null >"$folder/$node.log" 2>&1 &
    echo $! >"$scratch/$node.pid"
    wait $!
    status=$?
    rm -f "$scratch/$node.pid"
    return $status
}

burn_in() {
    "$@"
    case $? in
    0) echo "$2 passed" ;;
    101) echo "$2 FAILED" ;;
    *) echo "$2 untested: see $folder/$2.log" ;;
    esac
}

while read -r node state count; do
    case $state:$drained in
    drained:yes) burn_in without_a_job "$node" "$count" "$@" & ;;
    *\*:* | down* | drain* | fail* | inval* | unknown*) echo "$node untested: it is $state" ;;
    *) burn_in in_a_job "$node" "$count" "$@" & ;;
    esac
done >>"$results" <<NODES
$nodes
NODES
wait

report() { "${GISAGENT:-gisagent}" report "$folder" --job "$id" "$@"; }
report --format html >"$folder/report.html"
report || echo "The nodes are untested: no report compares them." >>"$results"
# Only the merged report can tell a card that is slower than those of other nodes.
if report --json 2>/dev/null | grep -q '"outlier": *true'; then
    echo "The ranking above has an outlier: FAILED" >>"$results"
fi
LC_ALL=C sort "$results"
if grep -q ' FAILED$' "$results"; then exit 1; fi
if grep -q ' untested: ' "$results"; then exit 3; fi
