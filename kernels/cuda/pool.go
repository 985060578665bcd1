package cuda

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// block is one allocation of device memory.
type block struct {
	address address
	bytes   int
	// released passes once the operations of the block's last owner have run. Later operations
	// queue behind those anyway; uploads of weights, on other streams, must wait for it.
	released event
	// filling says that uploads into it may be under way.
	filling atomic.Bool
}

// pool reuses blocks, because the driver is slow to allocate and stops the GPU to free.
// It holds at most about twice the most that was in use at once.
type pool struct {
	driver driver

	mu                   sync.Mutex
	idle                 []*block // oldest first
	idleBytes            int
	usedBytes, peakBytes int
}

func (p *pool) get(bytes int) (*block, error) {
	bytes = max(bytes, 1)
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.reuse(bytes)
	if b == nil {
		var err error
		if b, err = p.allocate(bytes); err != nil {
			return nil, fmt.Errorf("allocating %d bytes with %d in use: %w", bytes, p.usedBytes, err)
		}
	}
	p.usedBytes += b.bytes
	p.peakBytes = max(p.peakBytes, p.usedBytes)
	return b, nil
}

// put takes b back, for use once the work now queued on s is done.
func (p *pool) put(b *block, s stream) error {
	if err := p.driver.record(b.released, s); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, b)
	p.idleBytes += b.bytes
	p.usedBytes -= b.bytes
	return nil
}

// reuse takes the oldest idle block that wastes at most a third of itself.
func (p *pool) reuse(bytes int) *block {
	i := slices.IndexFunc(p.idle, func(b *block) bool { return bytes <= b.bytes && b.bytes <= bytes+bytes/2 })
	if i < 0 {
		return nil
	}
	return p.take(i)
}

func (p *pool) take(i int) *block {
	b := p.idle[i]
	p.idle = slices.Delete(p.idle, i, i+1)
	p.idleBytes -= b.bytes
	return b
}

func (p *pool) allocate(bytes int) (*block, error) {
	if err := p.trim(2*p.peakBytes - p.usedBytes - bytes); err != nil {
		return nil, err
	}
	a, err := p.driver.alloc(bytes)
	if err != nil && len(p.idle) > 0 {
		if err = p.trim(0); err == nil {
			a, err = p.driver.alloc(bytes)
		}
	}
	if err != nil {
		return nil, err
	}
	released, err := p.driver.newEvent()
	return &block{address: a, bytes: bytes, released: released}, err
}

// trim frees the oldest idle blocks until at most keep bytes are idle.
func (p *pool) trim(keep int) error {
	for p.idleBytes > max(keep, 0) {
		b := p.take(0)
		if err := cmp.Or(p.driver.waitFor(b.released), p.driver.free(b.address), p.driver.freeEvent(b.released)); err != nil {
			return err
		}
	}
	return nil
}

// newBlock returns an empty block once the device has failed, so that handles are never nil.
func (d *Device) newBlock(bytes int) *block {
	var b *block
	if d.do(func() (err error) { b, err = d.pool.get(bytes); return err }) != nil {
		return new(block)
	}
	return b
}

func (d *Device) freeBlock(b *block) {
	d.try(func() error { return d.pool.put(b, d.compute) })
}
