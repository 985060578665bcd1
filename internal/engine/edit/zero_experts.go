package edit

import (
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// UnchangedSuffix ends the note of an exact edit.
const UnchangedSuffix = ", leaving the function unchanged"

func (m *Result) editZeroExperts(e Options) error {
	var next *model.Model
	var change *model.Change
	var err error
	note := "removed the zero experts"
	switch {
	case e.AddZeroExperts > 0:
		next, change, err = m.AddZeroExperts(e.AddZeroExperts, model.ZeroOptions{Bias: e.ZeroBias, AllowLossy: e.AllowLossy})
		note = fmt.Sprintf("added %d zero experts to each MoE layer", e.AddZeroExperts)
	case e.RemoveZeroExperts:
		next, change, err = m.RemoveZeroExperts(e.AllowLossy)
	default:
		return nil
	}
	if err != nil {
		return err
	}
	if change.Exact {
		note += UnchangedSuffix
	} else {
		m.Lossy = append(m.Lossy, "the edit changes the model's function: "+change.Reason)
	}
	m.Notes = append(m.Notes, note)
	return m.become(next, nil)
}

// checkZeroExperts refuses zero experts where neither the target nor the model's family has them.
func (m *Result) checkZeroExperts(target layouts.Layout) error {
	traits := target.Traits()
	if m.Spec == nil || traits.ZeroExperts || !hasZeroExperts(m.Spec) {
		return nil
	}
	if _, err := source.ConfigOf(m.Model, m.Base); err == nil && (traits.Published || traits.Plain) {
		return nil
	}
	var holders []string
	for _, layout := range layouts.All() {
		if layout.Traits().ZeroExperts {
			holders = append(holders, layout.Name())
		}
	}
	return fmt.Errorf("%s has no zero experts for this model; %s has them, and so does hf for longcat_flash; --remove-zero-experts takes them out",
		target.Name(), strings.Join(holders, ", "))
}

func hasZeroExperts(spec *model.Spec) bool {
	for _, layer := range spec.Layers {
		if layer.MoE.ZeroExperts > 0 {
			return true
		}
	}
	return false
}
