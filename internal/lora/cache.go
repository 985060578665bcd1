package lora

import (
	"container/list"
	"errors"
	"sync"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Cache keeps the factors that were used last, as float32. Every tile of a matrix needs all of its A.
type Cache struct {
	mu      sync.Mutex
	room    int // bytes, and negative once it is overfull
	entries map[shard.Value]*list.Element
	recent  list.List
}

type entry struct {
	batch shard.Value
	load  func() ([]float32, error)
}

// NewCache returns a cache of so many bytes.
func NewCache(bytes int) *Cache { return &Cache{room: bytes, entries: map[shard.Value]*list.Element{}} }

// matrix returns a factor of so many elements, which must not be changed.
func (c *Cache) matrix(f Factor, elements int) ([]float32, error) {
	values, err := c.find(f.Batch).load()
	if err != nil {
		return nil, err
	}
	return values[f.Index*elements:][:elements], nil
}

func (c *Cache) find(batch shard.Value) *entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if known := c.entries[batch]; known != nil {
		c.recent.MoveToFront(known)
		return known.Value.(*entry)
	}
	size := func(v shard.Value) int { return v.Shape().Elements() * tensor.F32.Size() }
	const least = 3 // B, A and the magnitudes of one matrix
	for c.room -= size(batch); c.room < 0 && c.recent.Len() >= least; {
		oldest := c.recent.Remove(c.recent.Back()).(*entry)
		c.room += size(oldest.batch)
		delete(c.entries, oldest.batch)
	}
	added := &entry{batch, sync.OnceValues(func() ([]float32, error) { return loadFinite(batch) })}
	c.entries[batch] = c.recent.PushFront(added)
	return added
}

func loadFinite(v shard.Value) ([]float32, error) {
	block, err := shard.Load(v, tensor.F32)
	if err != nil {
		return nil, err
	}
	values, largest := vector.As[float32](block.Data), make([]float32, 1)
	if vector.Largest(largest, values, len(values)); !vector.Finite(largest[0]) {
		return nil, errors.New("it holds NaN or infinity")
	}
	return values, nil
}
