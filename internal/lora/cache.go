package lora

import (
	"container/list"
	"errors"
	"sync"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Cache keeps the factors that were used last, as float32. Every tile of a matrix needs all of its A.
type Cache struct {
	mu      sync.Mutex
	room    int // in floats, and negative while it is overfull
	entries map[shard.Value]*list.Element
	recent  list.List
	// spare holds evicted buffers by length. New memory would cost more than reading into it.
	spare map[int]*sync.Pool
}

type entry struct {
	batch shard.Value
	load  func() ([]float32, error)
	users int
}

// NewCache returns a cache of so many bytes. It holds more only while they are in use.
func NewCache(bytes int) *Cache {
	return &Cache{room: bytes / tensor.F32.Size(), entries: map[shard.Value]*list.Element{}, spare: map[int]*sync.Pool{}}
}

// matrix returns a factor of so many elements, to be read until release is called.
func (c *Cache) matrix(f Factor, elements int) (values []float32, release func(), err error) {
	e := c.use(f.Batch)
	if values, err = e.load(); err == nil {
		values = values[f.Index*elements:][:elements]
	}
	return values, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		e.users--
	}, err
}

func (c *Cache) use(batch shard.Value) *entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries[batch] == nil {
		size := batch.Shape().Elements()
		if c.spare[size] == nil {
			c.spare[size] = &sync.Pool{New: func() any { return new(make([]float32, size)) }}
		}
		c.room -= size
		c.evict()
		spare := c.spare[size]
		c.entries[batch] = c.recent.PushFront(&entry{batch: batch, load: sync.OnceValues(func() ([]float32, error) {
			values := *spare.Get().(*[]float32)
			return values, readFinite(batch, values)
		})})
	}
	c.recent.MoveToFront(c.entries[batch])
	e := c.entries[batch].Value.(*entry)
	e.users++
	return e
}

func (c *Cache) evict() {
	for next := c.recent.Back(); next != nil && c.room < 0; {
		oldest, e := next, next.Value.(*entry)
		if next = next.Prev(); e.users > 0 {
			continue
		}
		values, _ := e.load() // Its last user has waited for it.
		c.recent.Remove(oldest)
		delete(c.entries, e.batch)
		c.room += len(values)
		c.spare[len(values)].Put(&values)
	}
}

func readFinite(v shard.Value, values []float32) error {
	if err := v.Read(tensor.Whole(v.Shape()), kernels.FloatBlock(values, v.Shape())); err != nil {
		return err
	}
	largest := make([]float32, 1)
	if vector.Largest(largest, values, len(values)); !vector.Finite(largest[0]) {
		return errors.New("it holds NaN or infinity")
	}
	return nil
}
