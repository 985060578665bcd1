package cpu

import (
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// NewWeights implements kernels.Device.
func (d *Device) NewWeights(dtype tensor.DType, count, out, in int) kernels.Weights {
	data := d.buffers.get(count * out * in * dtype.Size())
	return kernels.Weights{Memory: &data, DType: dtype, Count: count, Out: out, In: in}
}

// Fill implements kernels.Device. The rows are read straight into place.
func (d *Device) Fill(w kernels.Weights, first, rows int, read func(dst []byte) error) error {
	return read(weightRows(w, first, rows))
}

// FreeWeights implements kernels.Device.
func (d *Device) FreeWeights(w kernels.Weights) {
	if data, ok := w.Memory.(*[]byte); ok {
		d.buffers.put(*data)
		*data = nil
	}
}

// weightRows returns the bytes of rows counted through the whole stack.
func weightRows(w kernels.Weights, first, rows int) []byte {
	pitch := w.In * w.DType.Size()
	return (*w.Memory.(*[]byte))[first*pitch : (first+rows)*pitch : (first+rows)*pitch]
}

// pool keeps freed weights for reuse, since zeroing and faulting in fresh memory costs more than
// reading into it. Idle and in use together, it holds at most an eighth more than was once in use.
type pool struct {
	mu                              sync.Mutex
	idle                            [][]byte // oldest first
	idleBytes, usedBytes, peakBytes int
}

// minPooled is the size below which the allocator is as good.
const minPooled = 64 << 10

func (p *pool) get(size int) []byte {
	if size >= minPooled {
		if data := p.take(size); data != nil {
			return data
		}
	}
	return make([]byte, size)
}

// take returns the idle buffer that fits best. If none fits, it drops enough to make room for one.
func (p *pool) take(size int) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	best := -1
	for i, data := range p.idle {
		if cap(data) >= size && cap(data) <= size+size/4 && (best < 0 || cap(data) <= cap(p.idle[best])) {
			best = i
		}
	}
	if best >= 0 {
		data := p.idle[best]
		p.idle = slices.Delete(p.idle, best, best+1)
		p.idleBytes, p.usedBytes = p.idleBytes-cap(data), p.usedBytes+cap(data)
		p.peakBytes = max(p.peakBytes, p.usedBytes)
		return data[:size]
	}
	p.usedBytes += size
	p.peakBytes = max(p.peakBytes, p.usedBytes)
	for p.idleBytes+p.usedBytes > p.peakBytes+p.peakBytes/8 {
		p.idleBytes -= cap(p.idle[0])
		p.idle = slices.Delete(p.idle, 0, 1)
	}
	return nil
}

func (p *pool) put(data []byte) {
	if cap(data) >= minPooled {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.idle = append(p.idle, data)
		p.idleBytes, p.usedBytes = p.idleBytes+cap(data), p.usedBytes-cap(data)
	}
}

func (p *pool) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle, p.idleBytes = nil, 0
}
