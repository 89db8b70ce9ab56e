package conformance

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	ts "github.com/torpor-sandbox/torpor/internal/testserver"
)

const (
	systemTools ts.Tools = "bindfs nftables"
	dockerTools ts.Tools = "docker.io docker-cli busybox-static"
)

// TestSystem holds each engine to its row of the table in docs/engines.md.
func TestSystem(t *testing.T) {
	eachEngine(t, ts.Options{}, func(t *testing.T, s *ts.Server) {
		box := s.Create(t, api.CreateRequest{Requires: []string{"sudo", "fuse", "docker"}})
		box.Install(systemTools)

		t.Run("what an engine lacks is refused", func(t *testing.T) {
			_, err := s.Client.Create(t.Context(), api.CreateRequest{Name: "x", Requires: []string{"teleport"}})
			ts.Refused(t, err, "bad_request", "teleport", "nftables")
			_, err = s.Client.Create(t.Context(), api.CreateRequest{Name: "x", Engine: "gvisor", Requires: []string{"nftables"}})
			ts.Refused(t, err, "bad_request", "gvisor does not offer nftables", "firecracker")
			_, err = s.Client.Create(t.Context(), api.CreateRequest{Name: "x", Engine: "firecracker", VCPU: new(33)})
			ts.Refused(t, err, "bad_request", "at most 32")
			_, err = s.Client.Create(t.Context(), api.CreateRequest{Name: "x", Engine: "xen"})
			ts.Refused(t, err, "bad_request", "xen", "qemu")
		})

		t.Run("root, sudo and FUSE", func(t *testing.T) {
			box := box.For(t)
			box.Expect("id -u; setpriv --reuid 1000 --regid 1000 --clear-groups sh -c 'id -un; sudo id -un'", "0\nuser\nroot")
			box.Sh("mkdir /under /over && bindfs /under /over && echo through >/over/file")
			ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
			box.Expect("echo again >>/over/file; cat /under/file", "through\nagain")
		})

		if box.Machine() {
			t.Run("nftables and modules", func(t *testing.T) {
				box := box.For(t)
				const knock = "bash -c '</dev/tcp/127.0.0.1/9' 2>&1 | grep -o -m1 'refused\\|No route'"
				box.Expect(knock, "refused")
				box.Sh(`echo 'table ip t { chain c { type filter hook input priority 0; tcp dport 9 reject with icmp host-unreachable; }; }' | nft -f -`)
				box.Expect(knock, "No route")
				box.Expect("modprobe dummy && grep -c ^dummy /proc/modules; modprobe absent 2>&1 | grep -c 'no module absent'", "1\n1")
			})
		}

		t.Run("Docker builds an image, whose container lives through a pause", func(t *testing.T) { docker(t, box.For(t)) })
	})
}

func docker(t *testing.T, box *ts.Box) {
	box.Install(dockerTools)
	daemon, network, address := "/.torpor/dockerd", "--network host", "127.0.0.1:80"
	if box.Machine() {
		daemon, network, address = "dockerd", "--publish 8080:80", "169.254.77.2:8080"
		// The daemon would give a containerd of its own too little time, under emulation.
		box.Sh("containerd >/dev/null 2>&1 & until [ -S /run/containerd/containerd.sock ]; do kill -0 $! || exit; sleep 1; done")
	}
	box.Sh(fmt.Sprintf(`ln -s iptables-nft /usr/sbin/iptables; %s >/tmp/log 2>&1 &
		until [ -S /run/docker.sock ] && docker version >/dev/null; do kill -0 $! || { tail /tmp/log; exit 1; }; sleep 1; done`, daemon))
	box.Sh(`mkdir image && cd image && cp /usr/bin/busybox . && touch gone && cat >Dockerfile <<'END' && docker build --network host -t counter .
FROM scratch
COPY busybox gone /
RUN ["/busybox", "sh", "-c", "/busybox rm /gone && /busybox --install -s /"]
CMD ["/sh", "-c", "n=0; while :; do n=$((n+1)); echo $n | /nc -l -p 80; done"]
END`)
	box.Sh("docker run --pull=never --detach --name counter " + network + " counter")
	ask := fmt.Sprintf(`until n=$(bash -c 'head -1 </dev/tcp/%s' 2>/dev/null) && [ -n "$n" ]; do sleep 0.2; done; echo $n`, strings.Replace(address, ":", "/", 1))
	for round := 1; round <= 2; round++ {
		box.Expect(ask, strconv.Itoa(round))
		ts.Must(t, box.Sleep(t.Context(), api.SleepDisk))
	}
	box.Expect(ask, "3")
	box.Expect("docker exec counter /sh -c '/ls /gone 2>/dev/null || echo removed'", "removed")
}
