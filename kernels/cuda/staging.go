package cuda

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/moeckpt/moeckpt/kernels"
)

// maxStages bounds pinned memory, at kernels.FillBytes each.
const maxStages = 32

const halfBytes = kernels.FillBytes / 2

// stage is a pinned buffer. One half is read into while the other goes up.
type stage struct {
	buffer []byte
	halves [2]stageHalf
	next   int
}

// stageHalf has a stream of its own, so that its upload waits for nothing else.
type stageHalf struct {
	stream stream
	// target is where its last upload went.
	target atomic.Pointer[block]
}

// take returns room for a band, and the half on whose stream it must go up.
func (st *stage) take(driver driver, size int) ([]byte, *stageHalf, error) {
	st.next = 1 - st.next
	half := &st.halves[st.next]
	err := driver.wait(half.stream)
	switch {
	case size <= halfBytes:
		return st.buffer[st.next*halfBytes:][:size], half, err
	case size <= len(st.buffer):
		return st.buffer[:size], half, cmp.Or(err, driver.wait(st.halves[1-st.next].stream))
	}
	return make([]byte, size), half, err
}

// staging lends out stages. Pinning is slow, so one is made only when all others are in use.
type staging struct {
	driver    driver
	turns     chan struct{}
	mu        sync.Mutex
	all, idle []*stage
}

// get prefers the last stage to come back, which is most likely in the caller's cache.
func (s *staging) get() (*stage, error) {
	s.mu.Lock()
	if n := len(s.idle); n > 0 {
		defer s.mu.Unlock()
		last := s.idle[n-1]
		s.idle = s.idle[:n-1]
		return last, nil
	}
	s.mu.Unlock()
	buffer, err := s.driver.allocPinned(kernels.FillBytes)
	if err != nil {
		return nil, fmt.Errorf("allocating pinned memory: %w", err)
	}
	st := &stage{buffer: buffer}
	for i := range st.halves {
		if st.halves[i].stream, err = s.driver.newStream(); err != nil {
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all = append(s.all, st)
	return st, nil
}

func (s *staging) put(st *stage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.idle = append(s.idle, st)
}

// finish waits for the uploads into a block. A half that has another target by now was waited for when it was taken.
func (s *staging) finish(b *block) error {
	s.mu.Lock()
	all := s.all
	s.mu.Unlock()
	for _, st := range all {
		for i := range st.halves {
			if half := &st.halves[i]; half.target.Load() == b {
				if err := s.driver.wait(half.stream); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
