package gateway

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
)

func TestParseConfig(t *testing.T) {
	cfg, err := ParseConfig(
		[]string{"\ufeff 10.1.2.3 / 8\r\n", "192.168.1.20", "FD00::/8", "::ffff:172.16.0.0/108", "[::1]"},
		[]string{" DB.Internal. = 10.0.0.5\r", "db.internal=::1", "db.internal=::ffff:10.0.0.5", "cache=127.0.0.1"})
	check(t, err)
	equal(t, "ranges", fmt.Sprint(cfg.AllowPrivate), "[10.0.0.0/8 192.168.1.20/32 fd00::/8 172.16.0.0/12 ::1/128]")
	equal(t, "names", fmt.Sprint(cfg.Resolve), "map[cache:[127.0.0.1] db.internal:[10.0.0.5 ::1]]")
}

func TestParseConfigNamesEveryBadValue(t *testing.T) {
	allow := []string{"", "10.0.0.0/33", "lan", "fe80::1%eth0", "10.0.0.0/8,172.16.0.0/12"}
	resolve := []string{"db", "=10.0.0.1", "*.test=10.0.0.1", "db=10.0.0.1:80", "db=", "a..b=::1", "10.0.0.1=10.0.0.2", "a b=::1"}
	_, err := ParseConfig(allow, resolve)
	for _, value := range append(allow, resolve...) {
		if err == nil || !strings.Contains(err.Error(), fmt.Sprintf("%q: ", value)) {
			t.Errorf("%q is not named in: %v", value, err)
		}
	}
}

func FuzzParseConfig(f *testing.F) {
	f.Add(" 10.1.2.3/8", "DB.test.=::ffff:10.0.0.1")
	f.Fuzz(func(t *testing.T, allow, resolve string) {
		cfg, err := ParseConfig([]string{allow}, []string{resolve})
		if err != nil {
			return
		}
		for name, addrs := range cfg.Resolve {
			again, err := ParseConfig([]string{cfg.AllowPrivate[0].String()}, []string{name + "=" + addrs[0].String()})
			if err != nil || !reflect.DeepEqual(again, cfg) {
				t.Errorf("%v reads back as %v, %v", cfg, again, err)
			}
		}
	})
}
