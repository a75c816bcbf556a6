#!/bin/busybox sh
# The first process of the virtual machine that run.sh starts.
/bin/busybox --install /bin
export PATH=/bin LD_LIBRARY_PATH=/lib
mount -t proc proc /proc && mount -t sysfs sys /sys && mount -t devtmpfs dev /dev

# tests COUNT COMMAND...: the command has to pass at least so many tests.
tests() {
  wanted="$1"
  shift
  "$@" 2>&1 | tee /tmp/said
  passed="$(sed -n 's/^test result: ok. \([0-9]*\) passed.*/\1/p' /tmp/said)"
  [ "${passed:-0}" -ge "$wanted" ]
}

all_tests() {
  ip address add 192.0.2.1/24 dev dummy0
  ip link set dummy0 mtu 9000 up
  rdma link add rxe0 type rxe netdev dummy0

  tests 4 tandem_transfer --ignored rdma::
  # The one that is left out is about load, and takes too long without hardware.
  tests 10 env TEST_TRANSPORT=rdma suite handoff:: --skip far_more

  # Root may lock any amount, so this needs another user.
  echo 'user:x:1000:1000::/tmp:/bin/sh' >/etc/passwd
  chmod a+rwx / /tmp /dev/infiniband/*
  su user -c 'ulimit -l 64; LD_LIBRARY_PATH=/lib /bin/tandem doctor --quick --transport rdma --link-to 127.0.0.1:1' 2>&1 |
    grep 'the limit is 65536; raise it with `ulimit -l unlimited`'

  tandem doctor --quick --link-listen 127.0.0.1:7000 >/tmp/waiting &
  for _ in $(seq 60); do grep -q Waiting /tmp/waiting || sleep 1; done
  tandem doctor --quick --link-to 127.0.0.1:7000 | grep 'of KV by rdma'
}

(
  set -e
  for module in /modules/*.ko; do insmod "$module"; done
  ip link set lo up
  # The kernel passes TASK on from its command line.
  if [ "$TASK" = bench ]; then delayed_link.sh; else all_tests; fi
  echo "RDMA $TASK: ok"
)
poweroff -f
