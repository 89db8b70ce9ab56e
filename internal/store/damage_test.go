package store

import (
	"crypto/sha256"
	"errors"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/torpor-sandbox/torpor/internal/store/backend"
)

// harms turn an object, given another of its kind, into what replaces it. Nil removes it.
var harms = map[string]func(data, other []byte) []byte{
	"flipped":         func(data, _ []byte) []byte { data[len(data)/2] ^= 1; return data },
	"version flipped": func(data, _ []byte) []byte { data[len(magic)] ^= 2; return data },
	"truncated":       func(data, _ []byte) []byte { return data[:len(data)-1] },
	"emptied":         func([]byte, []byte) []byte { return []byte{} },
	"grown":           func(data, _ []byte) []byte { return append(data, make([]byte, 3<<20)...) },
	"removed":         func([]byte, []byte) []byte { return nil },
	"swapped":         func(_, other []byte) []byte { return other },
}

func harm(t *testing.T, s *Store, how, object, other string) (undo func()) {
	sound := raw(t, s, object)
	if data := harms[how](slices.Clone(sound), raw(t, s, other)); data == nil {
		check(t, s.backend.Delete(ctx, object))
	} else {
		check(t, s.backend.Put(ctx, backend.Object{Key: object, Data: data}))
	}
	return func() { check(t, s.backend.Put(ctx, backend.Object{Key: object, Data: sound})) }
}

func testDamage(t *testing.T, location string) {
	s, data := open(t, location, testKey), noise(1, 20_000)
	content := files{"disk": data, "mem": data} // equal, yet they must share no chunk
	put(t, s, "a", content)
	put(t, s, "b", content, "a")
	mem, disk := chunksOf(t, s, "a", "mem")[0], chunksOf(t, s, "a", "disk")[0]
	reported := func(t *testing.T, object string, hurts ...Use) {
		t.Helper()
		if found := problems(t, s); len(found) != 1 || found[0].Object != object || !slices.Equal(found[0].Hurts, hurts) {
			t.Errorf("Verify found %v, want %s hurting %v", found, object, hurts)
		}
	}
	named := func(t *testing.T, file, object string) {
		t.Helper()
		left, err := tryGet(s, "a")
		d, ok := errors.AsType[*DamageError](err)
		if !ok || d.Bundle != "a" || d.File != file || d.Object != object || errors.Is(err, ErrUnavailable) || len(left) > 0 {
			t.Errorf("Get left %d files and returned %v", len(left), err)
		}
	}
	for how := range harms {
		t.Run("chunk "+how, func(t *testing.T) {
			defer harm(t, s, how, mem, disk)()
			named(t, "mem", mem)
			reported(t, mem, Use{"a", "mem"}, Use{"b", "mem"})
			expect(t, s, "a", files{"disk": data}, "disk")
		})
		t.Run("manifest "+how, func(t *testing.T) {
			defer harm(t, s, how, bundleObject("a"), bundleObject("b"))()
			expect(t, s, "b", content)
			if how == "removed" {
				if _, err := tryGet(s, "a"); !errors.Is(err, ErrNotFound) {
					t.Errorf("Get: %v", err)
				}
				return
			}
			named(t, "", bundleObject("a"))
			reported(t, bundleObject("a"), Use{Bundle: "a"})
			put(t, s, "c", files{"disk": noise(2, 10)}, "a")
			check(t, s.Delete(ctx, "c"))
			if freed, err := s.Collect(ctx); freed != 0 || !isDamage(err) {
				t.Errorf("Collect = %d, %v", freed, err)
			}
		})
		t.Run("marker "+how, func(t *testing.T) {
			harm(t, s, how, markerObject, mem)
			reported(t, markerObject)
			expect(t, s, "a", content)
			check(t, s.Check(ctx))
			if found := problems(t, s); found != nil {
				t.Errorf("after Check: %v", found)
			}
		})
	}
}

func testPutOverDamage(t *testing.T, location string) {
	s, content := open(t, location, testKey), files{"mem": noise(1, 2<<20+5)}
	put(t, s, "a", content)
	chunks := chunksOf(t, s, "a", "mem")
	for how := range harms {
		for _, base := range []string{"a", "absent"} {
			harm(t, s, how, chunks[0], chunks[1])
			put(t, s, "b", content, base)
			expect(t, s, "b", content)
			if found := problems(t, s); found != nil {
				t.Fatalf("a chunk that was %s was not rewritten: %v", how, found)
			}
		}
	}
}

func TestReadErrorIsReportedButIsNotDamage(t *testing.T) {
	s := open(t, t.TempDir(), testKey)
	put(t, s, "a", files{"f": noise(1, 10)})
	bad := chunksOf(t, s, "a", "f")[0]
	watch(s, func(_, key string) error { return map[string]error{bad: syscall.EIO}[key] })
	if _, err := tryGet(s, "a"); !errors.Is(err, ErrUnavailable) || isDamage(err) {
		t.Errorf("Get: %v", err)
	}
	if found := problems(t, s); len(found) != 1 || !strings.Contains(found[0].String(), "input/output error; hurts a (f)") {
		t.Errorf("Verify found %v", found)
	}
}

func TestNewerFormatIsLeftAlone(t *testing.T) {
	s := open(t, t.TempDir(), testKey)
	marker := []byte(magic + "\x02 anything")
	sum := sha256.Sum256(marker)
	check(t, s.backend.Put(ctx, backend.Object{Key: markerObject, Data: append(marker, sum[:]...)}))
	allFail(t, s, ErrNewerFormat)
}

// TestPutIsAtomic fails each backend operation of a Put in turn.
func TestPutIsAtomic(t *testing.T) {
	old := files{"disk": noise(1, 9000), "mem": noise(2, 9000)}
	next := files{"disk": noise(1, 20_000), "mem": noise(3, 9000)}
	for step := int32(1); ; step++ {
		s := open(t, t.TempDir(), testKey)
		put(t, s, "a", old)
		var count atomic.Int32
		watch(s, func(string, string) error {
			if count.Add(1) == step {
				return syscall.ENOSPC
			}
			return nil
		})
		_, err := tryPut(s, "a", next, "a")
		watch(s, nil)
		if count.Load() < step {
			check(t, err)
			return
		}
		if !errors.Is(err, ErrUnavailable) || !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("step %d: Put returned %v", step, err)
		}
		collect(t, s)
		if got, err := tryGet(s, "a"); err != nil || !got.equal(old) && !got.equal(next) {
			t.Fatalf("step %d: the bundle is neither the old nor the new one (%v)", step, err)
		}
	}
}

func TestChunksAreSyncedBeforeTheManifest(t *testing.T) {
	s := open(t, t.TempDir(), testKey)
	check(t, s.Check(ctx))
	var mu sync.Mutex
	unsynced := map[string]bool{}
	watch(s, func(op, key string) error {
		mu.Lock()
		defer mu.Unlock()
		if op == "put" && key == bundleObject("a") && len(unsynced) > 0 {
			t.Errorf("the manifest went before %v was synced", unsynced)
		}
		switch op {
		case "put":
			unsynced[path.Dir(key)] = true
		case "sync":
			delete(unsynced, key)
		}
		return nil
	})
	put(t, s, "a", files{"f": noise(1, 10<<20)})
	if len(unsynced) > 0 {
		t.Errorf("Put returned before %v was synced", unsynced)
	}
}
