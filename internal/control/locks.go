package control

import "sync"

// locks is a mutex for each id, kept only while someone wants it.
type locks struct {
	mu   sync.Mutex
	byID map[string]*countedLock
}

type countedLock struct {
	sync.Mutex
	users int
}

func (l *locks) lock(id string) (unlock func()) {
	unlock, _ = l.take(id, true)
	return unlock
}

// tryLock takes the lock only if nobody has it or waits for it.
func (l *locks) tryLock(id string) (unlock func(), ok bool) { return l.take(id, false) }

func (l *locks) take(id string, wait bool) (unlock func(), ok bool) {
	l.mu.Lock()
	lock := l.byID[id]
	if lock != nil && !wait {
		l.mu.Unlock()
		return nil, false
	}
	if lock == nil {
		if lock = new(countedLock); l.byID == nil {
			l.byID = map[string]*countedLock{}
		}
		l.byID[id] = lock
	}
	lock.users++
	l.mu.Unlock()

	lock.Lock()
	return func() {
		lock.Unlock()
		l.mu.Lock()
		defer l.mu.Unlock()
		if lock.users--; lock.users == 0 {
			delete(l.byID, id)
		}
	}, true
}
