#!/bin/sh
# A custom plugin for node-problem-detector, which reads exit 0 as no problem, 1 as a problem and
# any other as unknown. The arguments are the command that runs gisagent.
[ $# -gt 0 ] || set -- gisagent
line=$("$@" health --brief)
status=$?
case $status:$line in
0:healthy* | 0:warning:* | 1:failure:* | 3:?*)
    printf '%s\n' "$line"
    exit "$status"
    ;;
esac
# A program that cannot start also exits 1, and that must not condemn the node.
printf '%s\n' "unknown: $* health exited $status with no answer. See node-problem-detector's log."
exit 3
