package cpu

import (
	"fmt"
	"math"
	"testing"

	"github.com/moeckpt/moeckpt/kernels"
)

func TestRotate(t *testing.T) {
	b := newRig(t)
	// Position 0 turns its first pair by a quarter; position 1 doubles the first and turns the second back.
	cos, sin := b.literal(2, 0, 1, 2, 0), b.literal(2, 1, 0, 0, -1)
	for interleaved, want := range map[bool][2][5]float64{
		false: {{-3, 2, 1, 4, 5}, {2, 4, 6, -2, 5}},
		true:  {{-2, 1, 3, 4, 5}, {2, 4, 4, -3, 5}},
	} {
		x := b.matrix(4, 10, func(_, j int) float32 { return float32(j%5 + 1) })
		b.Rotate(x.Heads(2, 5), cos, sin, interleaved)
		b.check(fmt.Sprint("interleaved ", interleaved), x, func(i, j int) float64 { return want[i%2][j%5] })
	}
}

func TestAttend(t *testing.T) {
	const length, rows, heads, kvHeads, width, valueWidth = 11, 22, 6, 2, 8, 5
	b := newRig(t)
	for _, c := range []struct {
		window, chunk, shared int
		sinks                 bool
	}{{}, {window: 3}, {chunk: 4}, {shared: 3}, {sinks: true}, {3, 5, 2, true}} {
		own := width - c.shared
		q, k, v := b.random(rows, heads*width), b.random(rows, kvHeads*own), b.random(rows, kvHeads*valueWidth)
		shared, sinks, dst := b.random(rows, c.shared), b.random(1, heads), b.random(rows, heads*valueWidth)
		a := kernels.Attention{Q: q.Heads(heads, width), K: k.Heads(kvHeads, own), V: v.Heads(kvHeads, valueWidth),
			Length: length, Window: c.window, Chunk: c.chunk, Scale: 0.5}
		if c.shared > 0 {
			a.SharedKey = shared
		}
		if c.sinks {
			a.Sinks = sinks
		}
		b.Attend(dst.Heads(heads, valueWidth), a)

		query, key, value, sharedKey, sink := b.snapshot(q), b.snapshot(k), b.snapshot(v), b.snapshot(shared), b.snapshot(sinks)
		weight := func(i, j, h int) float64 {
			if j > i || i/length != j/length || c.window > 0 && i-j >= c.window || c.chunk > 0 && i%length/c.chunk != j%length/c.chunk {
				return 0
			}
			return math.Exp(0.5 * (sum(own, func(n int) float64 { return query(i, h*width+n) * key(j, h/3*own+n) }) +
				sum(c.shared, func(n int) float64 { return query(i, h*width+own+n) * sharedKey(j, n) })))
		}
		b.check(fmt.Sprintf("%+v", c), dst, func(i, col int) float64 {
			h := col / valueWidth
			total := sum(rows, func(j int) float64 { return weight(i, j, h) })
			if c.sinks {
				total += math.Exp(sink(0, h))
			}
			return sum(rows, func(j int) float64 { return weight(i, j, h) * value(j, h/3*valueWidth+col%valueWidth) }) / total
		})
	}
}
