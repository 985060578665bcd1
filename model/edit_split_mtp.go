package model

import "github.com/moeckpt/moeckpt/shard"

// SplitMTP returns the model without its multi-token-prediction layers, and the Hugging Face tensors that
// hold those. The tensors draw on the Values of m, which must not be quantised.
func (m *Model) SplitMTP() (rest *Model, tensors []shard.Placement, err error) {
	config, err := ConfigFor(m.Spec, m.Config)
	if err != nil {
		return nil, nil, err
	}
	names, _ := config.Names() // ConfigFor has found the family
	for t := range names.Tensors(m.Spec) {
		if t.Param.Layer >= len(m.Spec.Layers) && t.Presence == Required {
			tensors = append(tensors, t.PlacementsIn(nil)...)
		}
	}
	rest, spec := m.clone(), m.Spec.Clone()
	spec.MTP = nil
	return rest, tensors, rest.reshape(spec)
}
