package cuda

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// maxStages bounds pinned memory, at kernels.FillBytes each.
const maxStages = 32

// stage is a pinned buffer, with a stream of its own so that its uploads wait for nothing else.
type stage struct {
	buffer []byte
	stream stream
}

// staging lends out stages. Pinning is slow, so one is made only when all others are in use.
type staging struct {
	driver driver
	turns  chan struct{}
	mu     sync.Mutex
	idle   []stage
}

func (s *staging) get() (stage, error) {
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
		return stage{}, fmt.Errorf("allocating pinned memory: %w", err)
	}
	stream, err := s.driver.newStream()
	return stage{buffer, stream}, err
}

func (s *staging) put(st stage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.idle = append(s.idle, st)
}

// NewWeights implements kernels.Device.
func (d *Device) NewWeights(dtype tensor.DType, count, out, in int) kernels.Weights {
	if dtype != tensor.BF16 && dtype != tensor.F16 && dtype != tensor.F32 && dtype != tensor.U8 {
		_ = d.fail(fmt.Errorf("weights of type %s; want BF16, F16, F32 or U8", dtype))
	}
	return kernels.Weights{Memory: d.newBlock(count * out * in * dtype.Size()), DType: dtype, Count: count, Out: out, In: in}
}

// Fill implements kernels.Device.
func (d *Device) Fill(w kernels.Weights, first, rows int, read func(dst []byte) error) error {
	d.staging.turns <- struct{}{}
	defer func() { <-d.staging.turns }()
	var st stage
	if err := d.do(func() (err error) { st, err = d.staging.get(); return err }); err != nil {
		return err
	}
	defer d.staging.put(st)

	rowBytes := w.In * w.DType.Size()
	band := st.buffer
	if rows*rowBytes > len(band) {
		band = make([]byte, rows*rowBytes)
	}
	band = band[:rows*rowBytes]
	if err := read(band); err != nil || len(band) == 0 {
		return err
	}
	b := w.Memory.(*block)
	return d.do(func() error {
		if err := d.driver.waitFor(b.released); err != nil {
			return err
		}
		return cmp.Or(d.driver.upload(b.address+address(first*rowBytes), band, st.stream), d.driver.wait(st.stream))
	})
}

// FreeWeights implements kernels.Device.
func (d *Device) FreeWeights(w kernels.Weights) {
	if b, ok := w.Memory.(*block); ok {
		d.freeBlock(b)
	}
}
