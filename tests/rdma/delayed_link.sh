#!/bin/busybox sh
# In the virtual machine: handoffs by Soft-RoCE over a link with a rate and a delay, with several pieces in flight
# and with one. The link is slow, so that it limits the transfer and the emulated CPU does not.
set -e
MEGABITS=8 DELAY_MS=25 KV_BYTES=4194304

# Busybox's shell prefers its own, which know neither veth nor netem.
ip() { /bin/ip "$@"; }
tc() { /bin/tc "$@"; }

ip link add near type veth peer name far
# Both addresses are this machine's, so its own packets have to be routed before the table of local addresses is.
ip rule add pref 100 lookup local
ip rule del pref 0
attach() {
  echo 1 >"/proc/sys/net/ipv4/conf/$1/accept_local"
  ip address add "$2/32" dev "$1"
  ip link set "$1" mtu 9000 up
  tc qdisc add dev "$1" root netem rate "${MEGABITS}mbit" delay "${DELAY_MS}ms"
  rdma link add "rxe_$1" type rxe netdev "$1"
}
route() {
  ip route add "$3" dev "$1" src "$2" table 10
  ip route add "$3" dev "$1" src "$2"
}
attach near 198.51.100.1
attach far 198.51.100.2
route near 198.51.100.1 198.51.100.2
route far 198.51.100.2 198.51.100.1
ip rule add pref 10 iif lo lookup 10

# share PIECES: the percentage of the link's rate, from connecting to the confirmation.
share() {
  tandem doctor --quick --transport rdma --rdma-device rxe_far --link-listen "198.51.100.2:700$1" >"/tmp/waiting$1" &
  for _ in $(seq 60); do grep -q Waiting "/tmp/waiting$1" || sleep 1; done
  tandem doctor --quick --transport rdma --rdma-device rxe_near --pieces-in-flight "$1" --link-to "198.51.100.2:700$1" |
    tee /dev/console | awk -v least_ms="$((KV_BYTES * 8 / MEGABITS))e-3" '/^4.0 MiB of KV by rdma/ { printf "%.1f", 100 * least_ms / $(NF - 2) }'
}
several="$(share 8)"
one="$(share 1)"
echo "$MEGABITS Mb/s, $DELAY_MS ms each way: $several% of the rate with 8 pieces in flight, $one% with 1"
[ -n "$several" ] && [ -n "$one" ]
