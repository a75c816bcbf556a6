#!/usr/bin/env bash
# Starts a virtual machine with Soft-RoCE and no network, and runs guest.sh in it. Standard input is
# cargo's JSON messages, which name the test programs. With the argument `bench` it runs delayed_link.sh in place of the tests.
set -euo pipefail
cd "$(dirname "$0")/../.."
task="${1:-tests}"
guest="$PWD/.tools/guest"
image="$(mktemp -d)"
trap 'rm -rf "$image" "$image.cpio" "$image.log"' EXIT
mkdir -p "$image"/{bin,lib,lib64,modules,etc/libibverbs.d,proc,sys,dev,tmp}

# The load tester has a suite of the same name.
messages="$(grep -vF /loadtest/tests/)"
for program in deps/tandem_transfer- deps/suite- debug/tandem\"; do
  built="$(grep -F "$program" <<<"$messages" | grep -oP '"executable":"\K[^"]+' | tail -n 1)"
  name="$(basename "$built")"
  strip -o "$image/bin/${name%%-*}" "$built"
done
cp "$guest/bin/busybox" "$guest/usr/bin/rdma" "$guest/sbin/tc" "$guest/bin/ip" tests/rdma/delayed_link.sh "$image/bin"
cp "$guest"/usr/lib/*/libibverbs.so.1 "$guest"/usr/lib/*/libibverbs/librxe-*.so "$image/lib"
cp "$guest/etc/libibverbs.d/rxe.driver" "$image/etc/libibverbs.d"
for file in "$image"/bin/* "$image"/lib/*; do
  LD_LIBRARY_PATH="$guest/usr/lib/x86_64-linux-gnu:$guest/lib/x86_64-linux-gnu" ldd "$file" 2>/dev/null || true
done | grep -oP '=> \K/\S+' | sort -u | xargs cp -n -t "$image/lib"
cp /lib64/ld-linux-x86-64.so.2 "$image/lib64"

# Numbered, since each needs those before it.
number=10
for module in crc32_generic configfs udp_tunnel ip6_udp_tunnel ib_core ib_uverbs iw_cm ib_cm rdma_cm rdma_ucm rdma_rxe dummy veth sch_netem; do
  cp "$(find "$guest/lib/modules" -name "$module.ko")" "$image/modules/$((number++)).ko"
done
install tests/rdma/guest.sh "$image/init"
(cd "$image" && find . | "$guest/bin/busybox" cpio -o -H newc 2>/dev/null) >"$image.cpio"

# The staging buffers of eight ranks and their peer lock some 1.5 GiB.
timeout 1200 qemu-guest -accel tcg -cpu max -smp 2 -m 3G -nic none -display none -vga none -serial stdio -no-reboot \
  -kernel "$guest"/boot/vmlinuz-* -initrd "$image.cpio" -append "console=ttyS0 quiet panic=-1 TASK=$task" </dev/null |
  tee "$image.log"
grep -q "^RDMA $task: ok" "$image.log"
