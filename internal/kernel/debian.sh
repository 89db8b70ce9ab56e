# Writes a tar of Debian's cloud kernel to standard output: vmlinux, and
# lib/modules/VERSION. It runs as root in a sandbox of the base template.
set -eu
export DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8
exec 3>&1 >&2
cd "$(mktemp -d)"

apt-get -o Acquire::Retries=3 --error-on=any update
package=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p')
apt-get -o Acquire::Retries=3 -o APT::Sandbox::User=root download "$package" kmod
for deb in *.deb; do dpkg-deb -x "$deb" root; done
ln -s usr/lib root/lib
ln -s root/usr/bin/kmod depmod
./depmod -b root "$(ls root/lib/modules)"

# Monitors boot the ELF file that a bzImage carries. The x86 boot protocol's
# header says where that lies.
python3 - root/boot/vmlinuz-* <<'END' >root/usr/vmlinux
import lzma, struct, sys

image = open(sys.argv[1], "rb").read()
offset, length = struct.unpack_from("<II", image, 0x248)
start = (image[0x1F1] + 1) * 512 + offset
payload = image[start : start + length - 4]
if payload.startswith(b"\xfd7zXZ"):
    sys.stdout.buffer.write(lzma.LZMADecompressor().decompress(payload))
else:
    open("vmlinux.zst", "wb").write(payload)
END
if [ -e vmlinux.zst ]; then
	apt-get -o Acquire::Retries=3 -o APT::Sandbox::User=root download zstd
	dpkg-deb -x zstd*.deb zstd
	zstd/usr/bin/zstd -dc vmlinux.zst >root/usr/vmlinux
fi
tar -C root/usr -cf - vmlinux lib/modules >&3
