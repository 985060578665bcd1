package edit

import (
	"maps"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func (m *Result) cast(dtype tensor.DType) error {
	before := m.Model
	if err := m.become(m.Cast(dtype)); err != nil {
		return err
	}
	for name, value := range before.Values {
		// Quantised weights, which are stored under other names than the result's, decode to BF16.
		if after := m.Values[name]; after == nil && !dtype.Holds(tensor.BF16) || after != nil && !after.DType().Holds(value.DType()) {
			m.RoundedTo = dtype
		}
	}
	m.Notes = append(m.Notes, "cast to "+dtype.String())
	return nil
}

// widen gives these parameters back the F32 that a trainer did not keep. No value changes.
func (m *Result) widen(params []string) {
	wide, count := *m.Model, 0
	wide.Values = maps.Clone(m.Values)
	for _, name := range params {
		if v := wide.Values[name]; v != nil && v.DType() != tensor.F32 && v.DType().IsFloat() {
			wide.Values[name], count = shard.Cast(v, tensor.F32), count+1
		}
	}
	if count > 0 {
		m.Model, m.Notes = &wide, append(m.Notes, "widened "+display.Count(count, "tensor")+" to F32, as the model of --config has them")
	}
}

// leaveQuantiserFiles takes a quantiser's files out of the assets, unless they came with these very
// weights and still describe them. A server would believe them over the weights.
func (m *Result) leaveQuantiserFiles(src *source.Checkpoint) {
	src.Assets = slices.DeleteFunc(src.Assets, func(asset layouts.Asset) bool {
		beside := func(v tensor.View) bool { return filepath.Dir(v.File.Name()) == filepath.Dir(asset.File.Name()) }
		if !hf.DescribesQuantisation(asset) || m.RoundedTo == 0 && m.Quantised() && slices.ContainsFunc(src.Tensors, beside) {
			return false
		}
		m.Dropped = append(m.Dropped, layouts.Omission{Rule: "describes another quantisation", Name: asset.Path, Bytes: asset.File.Size()})
		return true
	})
	src.Assets = append(src.Assets, m.quantiserFiles...)
}
