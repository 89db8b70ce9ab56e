package control

import (
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/torpor-sandbox/torpor/internal/db"
	"github.com/torpor-sandbox/torpor/internal/egress"
)

// works returns the secret that each working stand-in stands for.
func (bs bindings) works() map[string]string {
	secrets := map[string]string{}
	for _, b := range bs {
		for _, s := range b.StandIns {
			if !b.Detached {
				secrets[s] = b.SecretID
			}
		}
	}
	return secrets
}

// Sandboxes attach, detach, fork and roll back to each other's pasts.
func TestStandIns(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		boxes, snapshots, madeFor := []bindings{nil}, []bindings{nil}, map[string]string{}
		key := rapid.SampledFrom([]string{"A", "B", "C"})
		change := func(fn func(*rapid.T, bindings) bindings) func(*rapid.T) {
			return func(t *rapid.T) {
				i := rapid.IntRange(0, len(boxes)-1).Draw(t, "box")
				before, text := boxes[i], fmt.Sprint(boxes[i])
				if boxes[i] = fn(t, before); fmt.Sprint(before) != text {
					t.Fatal("a list that rows share was changed")
				}
				snapshots = append(snapshots, boxes[i])
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"attach": change(func(t *rapid.T, bs bindings) bindings {
				key, id := key.Draw(t, "key"), rapid.SampledFrom([]string{"x", "y"}).Draw(t, "secret")
				bs = bs.attach(key, &db.Secret{ID: id})
				if _, known := madeFor[bs.env()[key]]; !known {
					madeFor[bs.env()[key]] = id
				}
				if bs.works()[bs.env()[key]] != id {
					t.Fatal("the new stand-in does not work")
				}
				return bs
			}),
			"detach": change(func(t *rapid.T, bs bindings) bindings {
				key := key.Draw(t, "key")
				b, _ := bs.attached(key)
				bs = bs.detach(key)
				if bs.env()[key] != "" || slices.ContainsFunc(b.StandIns, func(s string) bool { return bs.works()[s] != "" }) {
					t.Fatal("a stand-in outlives its binding")
				}
				return bs
			}),
			"fork": change(func(_ *rapid.T, bs bindings) bindings {
				boxes = append(boxes, bs)
				return bs
			}),
			"rollback": change(func(t *rapid.T, bs bindings) bindings {
				snapshot := rapid.SampledFrom(snapshots).Draw(t, "snapshot")
				after := bs.rollBack(snapshot)
				if !reflect.DeepEqual(after.env(), bs.env()) {
					t.Fatal("a rollback changed what is attached")
				}
				for _, standIn := range snapshot.env() {
					has := slices.ContainsFunc(bs, func(b db.Binding) bool { return !b.Detached && b.SecretID == madeFor[standIn] })
					if works := after.works()[standIn] != ""; works != has {
						t.Fatalf("the snapshot's stand-in works: %v; its secret is attached: %v", works, has)
					}
				}
				return after
			}),
			"": func(t *rapid.T) {
				for _, bs := range boxes {
					seen := map[string]bool{}
					for _, b := range bs {
						for _, s := range b.StandIns {
							if seen[s] || madeFor[s] != b.SecretID || len(b.StandIns) > maxStandIns {
								t.Fatalf("a stand-in is listed twice, or for another secret: %+v", bs)
							}
							seen[s] = true
						}
					}
				}
			},
		})
	})
}

func TestBindingsStayBounded(t *testing.T) {
	secret := &db.Secret{ID: "x"}
	bs := bindings{}.attach("KEPT", secret)
	own := bs.env()["KEPT"]
	var last string
	for range 200 {
		other := bindings{}.attach("KEPT", secret)
		bs, last = bs.attach("A", secret).detach("A").rollBack(other), other.env()["KEPT"]
	}
	if works := bs.works(); len(bs) != maxDetached+1 || len(works) != maxStandIns || works[own] == "" || works[last] == "" {
		t.Fatalf("%d bindings with %d working stand-ins, or not the own and the latest", len(bs), len(works))
	}
}

func TestProviders(t *testing.T) {
	for _, p := range providers {
		auth, hosts, err := egress.NormalizeSecret(p.Auth, p.Hosts)
		if err != nil || !reflect.DeepEqual(auth, p.Auth) || !slices.Equal(hosts, p.Hosts) {
			t.Errorf("%s is not as a user's own secret would be stored: %v", p.Name, err)
		}
		if text := p.newStandIn(); !standIn.MatchString(text) || text == p.newStandIn() {
			t.Errorf("%s has the stand-in %q, which repeats or could not be imported", p.Name, text)
		}
	}
	for name, shape := range map[string]string{
		"github": `^ghp_[A-Za-z0-9]{36}$`, "gemini": `^AIza[\w-]{35}$`, "exa": `^[A-Za-z0-9]{32}$`, "": `^ssrv_proxy_[\w-]{43}$`,
	} {
		if p, _ := providerNamed(name); !regexp.MustCompile(shape).MatchString(p.newStandIn()) {
			t.Errorf("%q has stand-ins like %q", name, p.newStandIn())
		}
	}
}
