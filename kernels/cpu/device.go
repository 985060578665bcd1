// Package cpu owns the kernels.Device that runs on the host's processors. It is the reference for
// other devices: matrix products accumulate in float32 over short runs, and the other sums and
// the transcendental functions are computed in float64 and rounded once.
//
// Results do not depend on the number of threads.
package cpu

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/kernels"
)

// Device implements kernels.Device. Each operation has finished when its call returns.
type Device struct {
	threads int
	buffers pool
}

var _ kernels.Device = (*Device)(nil)

// New returns a device that uses up to the given number of threads, or all if that is not positive.
func New(threads int) *Device {
	if threads <= 0 {
		threads = cores.Count()
	}
	return &Device{threads: threads}
}

// Name implements kernels.Device.
func (d *Device) Name() string {
	code := "portable"
	if useAVX2 {
		code = "AVX2"
	}
	return fmt.Sprintf("CPU (%s, threads: %d)", code, d.threads)
}

// Sync implements kernels.Device.
func (d *Device) Sync() error { return nil }

// Close implements kernels.Device.
func (d *Device) Close() error {
	d.buffers.clear()
	return nil
}

// NewMatrix implements kernels.Device.
func (d *Device) NewMatrix(rows, cols int) kernels.Matrix {
	values := make([]float32, rows*cols)
	return kernels.Matrix{Memory: &values, Rows: rows, Cols: cols, Stride: cols}
}

// Free implements kernels.Device.
func (d *Device) Free(matrices ...kernels.Matrix) {
	for _, m := range matrices {
		if !m.Absent() {
			*m.Memory.(*[]float32) = nil
		}
	}
}

// Upload implements kernels.Device.
func (d *Device) Upload(dst kernels.Matrix, values []float32) {
	for i := range dst.Rows {
		copy(row(dst, i), values[i*dst.Cols:][:dst.Cols])
	}
}

// Download implements kernels.Device.
func (d *Device) Download(src kernels.Matrix) ([]float32, error) {
	values := make([]float32, 0, src.Rows*src.Cols)
	for i := range src.Rows {
		values = append(values, row(src, i)...)
	}
	return values, nil
}

// row returns row i of m, or nil if m is absent.
func row(m kernels.Matrix, i int) []float32 {
	if m.Absent() || m.Cols == 0 {
		return nil
	}
	return (*m.Memory.(*[]float32))[m.Offset+i*m.Stride:][:m.Cols]
}

// head returns head h of row i.
func head(m kernels.Heads, i, h int) []float32 {
	return row(m.ColRange(h*m.Step, m.Width), i)
}

// nanosPerThread is the least work that repays waking a thread.
const nanosPerThread = 50_000

// parallel calls do for each of n tasks, which take roughly the given nanoseconds in all.
func (d *Device) parallel(n, nanos int, do func(task int)) {
	threads := min(d.threads, n, nanos/nanosPerThread)
	if threads <= 1 {
		for task := range n {
			do(task)
		}
		return
	}
	// Runs of neighbouring tasks keep memory sequential; many runs even out slow threads.
	run := max(1, n/(threads*16))
	var next atomic.Int64
	work := func() {
		for {
			first := int(next.Add(1)-1) * run
			if first >= n {
				return
			}
			for task := first; task < min(first+run, n); task++ {
				do(task)
			}
		}
	}
	var workers sync.WaitGroup
	for range threads - 1 {
		workers.Go(func() {
			defer crash.Catch()
			work()
		})
	}
	work()
	workers.Wait()
}

// eachRow calls do for each row of m, at a cost of about a nanosecond an element.
func (d *Device) eachRow(m kernels.Matrix, do func(i int)) { d.parallel(m.Rows, m.Rows*m.Cols, do) }
