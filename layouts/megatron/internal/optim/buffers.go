package optim

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// alignment divides the start of each parameter within its bucket.
const alignment = 64

// A buffer holds the parameters of one dtype in one virtual stage, last first, in buckets.
type buffer struct {
	dtype   tensor.DType
	buckets []bucket
}

type bucket struct {
	slots  []slot
	length int
}

type slot struct {
	parameter
	start int
}

// A bucketLimit returns the length at which a bucket is closed, or 0 if there is none.
type bucketLimit func(chunk, buffer, bucket int) int

// pack lays out the buffers of one link on one rank, in the order of their gbuf_idx.
func pack(chunks [][]parameter, full bucketLimit) (buffers []buffer) {
	for c, chunk := range chunks {
		for len(chunk) > 0 {
			b := buffer{dtype: chunk[0].DType}
			b.fill(chunk, func(bucket int) int { return full(c, len(buffers), bucket) })
			buffers = append(buffers, b)
			chunk = slices.DeleteFunc(slices.Clone(chunk), func(p parameter) bool { return p.DType == b.dtype })
		}
	}
	return buffers
}

func (b *buffer) fill(parameters []parameter, full func(bucket int) int) {
	var open bucket
	closeIf := func(done bool) {
		if done && open.slots != nil {
			b.buckets, open = append(b.buckets, open), bucket{}
		}
	}
	for _, p := range slices.Backward(parameters) {
		if p.DType != b.dtype {
			continue
		}
		open.length = arith.RoundUp(open.length, alignment)
		closeIf(p.ownBucket)
		open.slots = append(open.slots, slot{p, open.length})
		open.length += p.elements()
		most := full(len(b.buckets))
		closeIf(p.ownBucket || most > 0 && open.length >= most)
	}
	closeIf(true)
}

func (b buffer) lengths() (lengths []int) {
	for _, bucket := range b.buckets {
		lengths = append(lengths, bucket.length)
	}
	return lengths
}

// vectors returns one state of each of the bucket's parameters, with zeros in the gap that follows it.
func (b bucket) vectors(state model.State) []shard.Expr {
	vectors, end := make([]shard.Expr, len(b.slots)), b.length
	for i, s := range slices.Backward(b.slots) {
		vectors[i], end = shard.Pad(shard.Flatten(state.Expr(s.Expr)), 0, end-s.start), s.start
	}
	return vectors
}

// bucketing is how a run cuts its buffers: into buckets of a size, into a count of them, or not at all.
type bucketing struct{ size, count int }

// defaultBucketSize is Megatron's for a number of data-parallel and context-parallel ranks.
func defaultBucketSize(ranks int) int { return max(40_000_000, 1_000_000*ranks) }

// bucketLimit applies to the first chunk of the model alone, since only its gradients are reduced while they are computed.
func (b bucketing) bucketLimit(s share) bucketLimit {
	size := b.size
	if b.count > 0 {
		total := 0
		for _, p := range slices.Concat(s.chunks...) {
			total += p.elements()
		}
		size = total / b.count
	}
	return func(chunk, _, _ int) int {
		if s.stage > 0 || chunk > 0 {
			return 0
		}
		return size
	}
}
