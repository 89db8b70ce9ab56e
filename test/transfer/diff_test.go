package transfer

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/torpor-sandbox/torpor/api"
	"github.com/torpor-sandbox/torpor/client"
	"github.com/torpor-sandbox/torpor/internal/testserver"
)

func expectDiff(t *testing.T, s *testserver.Server, from, to string, opts client.DiffOptions, want ...string) api.Diff {
	t.Helper()
	diff, err := s.Client.Diff(t.Context(), from, to, opts)
	must(t, err)
	var got []string
	for _, c := range diff.Changes {
		got = append(got, strings.Join(append([]string{string(c.Kind), c.Path}, c.Aspects...), " "))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("the diff is\n%.4000s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	return diff
}

// expectTidy checks that no throwaway guest or copy is left.
func expectTidy(t *testing.T, s *testserver.Server) {
	t.Helper()
	testserver.Eventually(t, "only sandboxes have guests and files", func() bool {
		work, err := os.ReadDir(filepath.Join(s.Data, "work"))
		must(t, err)
		sandboxes, _, err := s.Client.List(t.Context(), client.ListOptions{})
		must(t, err)
		guests := len(s.Guests(""))
		for _, sandbox := range sandboxes {
			guests -= len(s.Guests(sandbox.ID))
		}
		return len(work) == 0 && guests == 0
	})
}

func TestDiff(t *testing.T) {
	s := testserver.New(t, testserver.Options{})
	source := s.Create(t, api.CreateRequest{Name: "source"})
	source.Sh(`mkdir -p app/old app/node_modules; cd app; echo one >kept; echo aaaa >sly; echo x >old/f; echo x >mode; echo x >owner
		echo x >becomes-link; echo x >touched; ln -s kept link; seq 100 >text; : >empty; echo x >node_modules/m`)
	all := client.DiffOptions{}

	t.Run("what Torpor writes is no change", func(t *testing.T) {
		expectDiff(t, s, fork(t, s, source, "").ID, fork(t, s, source, "").ID, all)
		fresh, other := s.Create(t, api.CreateRequest{}), s.Create(t, api.CreateRequest{})
		expectDiff(t, s, fresh.ID, other.ID, all)
		other.Sh("echo 10.1.1.1 db >>/etc/hosts; echo options ndots:2 >>/etc/resolv.conf")
		diff := expectDiff(t, s, fresh.ID, other.ID, client.DiffOptions{Patch: true}, "changed /etc/hosts content", "changed /etc/resolv.conf content")
		if patch := diff.Changes[0].Patch; !strings.HasSuffix(patch, "\n+10.1.1.1 db\n") || strings.Contains(patch, "sb-") {
			t.Fatalf("the patch of /etc/hosts is\n%s", patch)
		}
	})

	t.Run("every kind of change", func(t *testing.T) {
		b := fork(t, s, source, "branch")
		b.Sh(`cd app; cp -p sly /dev/shm/sly; echo bbbb >sly; touch -r /dev/shm/sly sly; rm -r old empty; chmod 4755 mode; chown 7:8 owner
			ln -sf kept becomes-link; touch -d 2001-01-01 touched; ln -sfn sly link; sed -i s/^50$/fifty/ text; echo y >node_modules/m
			printf '\0\1' >binary; seq 300000 >large; printf 'no newline' >"$(printf 'odd\377\n name')"; : >'new empty'`)
		const app = " /home/user/app/"
		want := []string{
			"changed" + app + "becomes-link type", "added" + app + "binary", "removed" + app + "empty", "added" + app + "large",
			"changed" + app + "link target", "changed" + app + "mode mode", "added" + app + "new empty", "changed" + app + "node_modules/m content",
			`added "/home/user/app/odd\377\n name"`, "removed" + app + "old", "removed" + app + "old/f", "changed" + app + "owner owner",
			"changed" + app + "sly content", "changed" + app + "text content",
		}
		diff := expectDiff(t, s, source.ID, b.ID, client.DiffOptions{Patch: true}, want...)
		if diff.Truncated || diff.Changes[1].PatchOmitted != api.PatchOmittedBinary || diff.Changes[3].PatchOmitted != api.PatchOmittedLarge {
			t.Fatalf("binary and large files: %+v", diff)
		}
		diff = expectDiff(t, s, source.ID, b.ID, client.DiffOptions{
			Paths: []string{"/home/user/app/old/", "/home/user/app/node_modules", "/home/user/app/te"}, Exclude: []string{"node_*"},
		}, want[9:11]...)
		if !slices.Equal(diff.UnmatchedPaths, []string{"/home/user/app/te"}) {
			t.Fatalf("unmatched paths: %q", diff.UnmatchedPaths)
		}
		if diff = expectDiff(t, s, source.ID, b.ID, client.DiffOptions{Limit: 2}, want[:2]...); !diff.Truncated || diff.TruncatedReason == "" {
			t.Fatalf("a diff at its limit does not say so: %+v", diff)
		}

		// With its patch, the one becomes the other in all that git tracks.
		patch, _ := run(t, s.CLI("diff", "source", "branch", "app", "--patch", "--exit-code"), 1)
		patched := fork(t, s, source, "")
		_, err := patched.WriteFile(t.Context(), "/dev.patch", strings.NewReader(patch), 0)
		must(t, err)
		patched.Sh("cd / && git apply dev.patch && rm dev.patch")
		expectDiff(t, s, patched.ID, b.ID, all, want[1], want[3], want[5], want[11])

		run(t, s.CLI("diff", "source", "source", "--exit-code"), 0)
		run(t, s.CLI("diff", "source", "missing", "--exit-code"), 125)
	})

	t.Run("the template's files", func(t *testing.T) {
		a, b := fork(t, s, source, ""), fork(t, s, source, "")
		for i, box := range []*testserver.Box{a, b} {
			box.Sh(fmt.Sprintf("printf %d | dd of=/usr/bin/less conv=notrunc 2>&1; touch -d 2001-01-01 /usr/bin/less", i))
		}
		expectDiff(t, s, a.ID, b.ID, all, "changed /usr/bin/less content")

		// Two files that differ in nothing but content come to one path untouched.
		twins := strings.Fields(a.Sh(`python3 -c '
import os
seen = {}
for dir, _, names in os.walk("/usr/share"):
    for name in names:
        file = dir + "/" + name
        st = os.lstat(file)
        other = seen.setdefault((name, st.st_size, st.st_ctime_ns, st.st_mode), file)
        nested = other.startswith(dir) or file.startswith(os.path.dirname(other))
        if not nested and not os.path.islink(file) and open(other, "rb").read() != open(file, "rb").read():
            print(other, file)
            exit()'`))
		if len(twins) != 2 {
			t.Skip("this host's template has no two files with one name, size and time")
		}
		a.Sh("mv " + filepath.Dir(twins[0]) + " /moved")
		b.Sh("mv " + filepath.Dir(twins[1]) + " /moved")
		moved := "/moved/" + filepath.Base(twins[0])
		expectDiff(t, s, a.ID, b.ID, client.DiffOptions{Paths: []string{moved}}, "changed "+moved+" content")
	})

	t.Run("a large directory and a large file", func(t *testing.T) {
		a := fork(t, s, source, "")
		a.Sh("mkdir many; cd many; seq 4500 | xargs touch; truncate -s 70M ../big")
		b := fork(t, s, a, "")
		b.Sh("rm many/999; printf x | dd of=big bs=1 seek=73400319 conv=notrunc 2>&1")
		expectDiff(t, s, a.ID, b.ID, all, "changed /home/user/big content", "removed /home/user/many/999")
	})

	t.Run("nothing is woken", func(t *testing.T) {
		b := fork(t, s, source, "")
		b.StartCounter()
		snap, err := b.Snapshot(t.Context(), api.SnapshotRequest{})
		must(t, err)
		b.Sh("echo new >new")
		for _, depth := range []api.Sleep{api.SleepMemory, api.SleepDisk, api.SleepStore} {
			must(t, b.Sleep(t.Context(), depth))
			before := b.State()
			expectDiff(t, s, snap.ID, b.ID, all, "added /home/user/new")
			if state := b.State(); state.Status != api.StatusPaused || (depth != api.SleepMemory && state.Sleep != before.Sleep) {
				t.Fatalf("after a diff at depth %s the sandbox is %s, at %s", depth, state.Status, state.Sleep)
			}
		}
		b.Expect(testserver.CountCommand, "1")
	})

	t.Run("bad requests", func(t *testing.T) {
		_, err := s.Client.Diff(t.Context(), source.ID, "nothing", all)
		testserver.Refused(t, err, "not_found", "no sandbox or snapshot")
		_, err = s.Client.Diff(t.Context(), source.ID, source.ID, client.DiffOptions{Paths: []string{"app"}})
		testserver.Refused(t, err, "bad_request", "absolute")
		_, err = s.Client.Diff(t.Context(), source.ID, source.ID, client.DiffOptions{Exclude: []string{"[a"}})
		testserver.Refused(t, err, "bad_request", "cannot exclude")
	})
	expectTidy(t, s)
}
