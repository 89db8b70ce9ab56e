package microvm

import (
	"sync"
	"time"
)

// counterKHz measures the CPU's time-stamp counter, which an emulated guest reads as its own.
var counterKHz = sync.OnceValue(func() int64 {
	// A reading counts only if nothing came between the two clocks.
	sample := func() (counter int64, at time.Time) {
		for best, tries := time.Hour, 0; tries < 20; tries++ {
			before := time.Now()
			c := readCounter()
			if took := time.Since(before); took < best {
				best, counter, at = took, c, before
			}
		}
		return counter, at
	}
	first, began := sample()
	time.Sleep(20 * time.Millisecond)
	second, ended := sample()
	return int64(float64(second-first) / ended.Sub(began).Seconds() / 1000)
})
