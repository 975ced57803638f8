#!/boot/busybox sh
# shellcheck shell=sh
# The guest's first process. It borrows the host's programs, read-only, and then runs the commands
# that come through a serial port, one a line. Their output goes to the folder shared with the host.
set -e
/boot/busybox --install -s /boot
export PATH=/boot
mkdir -p /proc /sys /dev /host /share /mnt /run /root /tmp
chmod 755 /
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
for module in /modules/*; do insmod "$module"; done

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" usr /host
mount -t 9p -o "$options" share /share
ln -s host /usr
for name in bin sbin lib lib64; do ln -s "usr/$name" /; done
printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/tmp:/bin/sh\n' >/etc/passwd
printf 'root:x:0:\nnogroup:x:65534:\n' >/etc/group
export HOME=/root PATH=/ntx:/ntx/scripts:/usr/sbin:/usr/bin:/boot

until [ -e /dev/vport2p1 ]; do sleep 0.1; done
exec 3<>/dev/vport2p1
set +e
echo ready >&3
while read -r number <&3; do
    # shellcheck source=/dev/null
    (. "/share/$number.sh") </dev/null >"/share/$number.out" 2>"/share/$number.err" 3>&-
    echo $? >&3
done
