package shard

import (
	"slices"
	"sort"

	"github.com/moeckpt/moeckpt/tensor"
)

// Replica is a second place in which a part of a value is stored.
type Replica struct{ Original, Copy tensor.View }

// Replicas lists the replicas of the stored values from which v is read.
func Replicas(v Value) []Replica {
	var replicas []Replica
	eachStored(v, func(s *Stored) {
		for _, replica := range s.replicas {
			i := sort.Search(len(s.chunks), func(i int) bool { return compareBoxes(s.chunks[i].Box, replica.Box) >= 0 })
			replicas = append(replicas, Replica{s.chunks[i].View, replica.View})
		}
	})
	return replicas
}

// Compare reads both copies.
func (r Replica) Compare() (Difference, error) {
	return Compare(StoredView(r.Original), StoredView(r.Copy), tensor.Whole(r.Copy.Shape))
}

// ChecksumsAgree reports whether the containers' checksums vouch for the copies being equal.
// If not, they may still be: they may lie among other tensors, or beside padding that differs.
func (r Replica) ChecksumsAgree() bool {
	a, b := r.Original, r.Copy
	return a.Storage != nil && b.Storage != nil && a.Storage.CRC32 == b.Storage.CRC32 && a.Storage.Size == b.Storage.Size &&
		a.Offset-a.Storage.Offset == b.Offset-b.Storage.Offset && a.DType == b.DType && slices.Equal(a.Strides, b.Strides)
}
