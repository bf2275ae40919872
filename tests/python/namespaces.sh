#!/bin/sh
# Usage: unshare --user --map-root-user --net --mount --uts namespaces.sh COUNT COMMAND...
# Runs COMMAND under mpirun as COUNT ranks, each in a network namespace and under a host name of its own, so
# that all traffic crosses a bridge as TCP. Nothing outside those namespaces is changed or can be reached.
set -eu
PATH=$PATH:/usr/sbin:/sbin

# mpirun calls this file in place of ssh.
if [ "$1" = --enter ]; then
    host=$2
    shift 2
    exec ip netns exec "$host" unshare --uts sh -c "hostname rank${host##*.}; $*"
fi

count=$1
shift
mount -t tmpfs tmpfs /run
ip link set lo up
ip link add hub type bridge
ip address add 192.0.2.254/24 dev hub
ip link set hub up
hosts=
for n in $(seq "$count"); do
    host=192.0.2.$n
    ip netns add "$host"
    ip link add "port$n" type veth peer name wire netns "$host"
    ip link set "port$n" master hub up
    ip -n "$host" address add "$host/24" dev wire
    ip -n "$host" link set wire up
    ip -n "$host" link set lo up
    hosts=$hosts${hosts:+,}$host
done
mpirun --allow-run-as-root --host "$hosts" -n "$count" --bind-to none --mca plm_rsh_agent "$0 --enter" \
    --mca plm_rsh_no_tree_spawn 1 --mca btl self,tcp "$@"
for n in $(seq "$count"); do
    echo "rank $((n - 1)) received $(ip netns exec "192.0.2.$n" cat /sys/class/net/wire/statistics/rx_bytes) bytes"
done
