package forward

import (
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// A matrix is on the device, and a table on the host.
type (
	matrix = kernels.Matrix
	table  = recording.Table
)

// device is a kernels.Device with a stream of weights, and with activations that are freed by scope.
// Errors stick in the loader.
type device struct {
	kernels.Device
	loader *loader.Loader
	live   []matrix
}

func (m *device) matrix(rows, cols int) matrix {
	m.live = append(m.live, m.NewMatrix(rows, cols))
	return m.live[len(m.live)-1]
}

// scope returns a function that frees the matrices made from now on.
func (m *device) scope() (end func()) {
	mark := len(m.live)
	return func() {
		m.Free(m.live[mark:]...)
		m.live = m.live[:mark]
	}
}

// upload returns an absent matrix for no values.
func (m *device) upload(t table) matrix {
	if len(t.Values) == 0 {
		return matrix{}
	}
	x := m.matrix(t.Rows(), t.Cols)
	m.Upload(x, t.Values)
	return x
}

func (m *device) uploadRow(values []float32) matrix {
	return m.upload(table{Values: values, Cols: len(values)})
}

// download returns zeros after a failure.
func (m *device) download(x matrix) table {
	values, err := m.Download(x)
	if err != nil {
		m.loader.Fail(err)
		values = make([]float32, x.Rows*x.Cols)
	}
	return table{Values: values, Cols: x.Cols}
}

// distance compares want with as many first rows of got.
func (m *device) distance(want, got matrix) (total outcome.Distance) {
	for _, d := range m.rowDistances(want, got) {
		total.Add(d)
	}
	return total
}

func (m *device) rowDistances(want, got matrix) (rows []outcome.Distance) {
	defer m.scope()()
	sums := m.matrix(want.Rows, 2)
	m.Compare(sums, want, got.RowRange(0, want.Rows))
	for row := range slices.Chunk(m.download(sums).Values, 2) {
		rows = append(rows, outcome.Distance{Gap: float64(row[0]), Norm: float64(row[1])})
	}
	return rows
}

// normalised returns the RMS norm of each row of x.
func (m *device) normalised(x matrix, weight []float32, eps float64) matrix {
	dst := m.matrix(x.Rows, x.Cols)
	m.RMSNorm(dst.Heads(1, x.Cols), x.Heads(1, x.Cols), m.uploadRow(weight), float32(eps))
	return dst
}
