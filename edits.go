package moeckpt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// Edits change a model on its way. The zero value changes nothing.
type Edits struct {
	// DType is the type to cast weights to: BF16, F16, F32, or F8E4M3 for block-scaled FP8.
	DType tensor.DType
	// AddZeroExperts inserts that many zero experts into each MoE layer, leaving the function unchanged.
	AddZeroExperts int
	// ZeroBias, if set, is the selection bias of the new zero experts. It makes them live, and is lossy.
	ZeroBias          *float64
	RemoveZeroExperts bool
	// Drop holds globs of tensors to leave out.
	Drop []string
	// WeightsOnly lets Reshard leave optimizer state behind.
	WeightsOnly bool
	// AllowLossy goes on, with a warning, where the result would compute another function.
	AllowLossy bool
}

// edited is a model after its edits, with an account of them.
type edited struct {
	*model.Model
	// base is the last config that described the model.
	base    *model.Config
	dropped []layouts.Omission
	notes   []string
	// lossy says how the function was changed, other than by rounding.
	lossy []string
	// roundedTo is the type of a cast that lost precision.
	roundedTo tensor.DType
}

func (e Edits) check(target layouts.Layout) error {
	switch {
	case e.AddZeroExperts < 0:
		return fmt.Errorf("--add-zero-experts %d: want a positive number", e.AddZeroExperts)
	case e.AddZeroExperts > 0 && e.RemoveZeroExperts:
		return errors.New("--add-zero-experts and --remove-zero-experts exclude each other")
	case e.ZeroBias != nil && e.AddZeroExperts == 0:
		return errors.New("--zero-bias needs --add-zero-experts")
	case e.DType == tensor.F8E4M3 && !target.Traits().Published:
		return fmt.Errorf("--dtype fp8 is for serving, and %s holds no scales; use --to hf or --to hf-fused", target.Name())
	case e.DType != 0 && e.DType != tensor.F8E4M3 && e.DType != tensor.BF16 && e.DType != tensor.F16 && e.DType != tensor.F32:
		return fmt.Errorf("--dtype %v: valid: bf16 f16 f32 fp8", e.DType)
	}
	return nil
}

// apply edits a source for a target, which is handed the model in the form that its traits ask for.
func (o ConvertOptions) apply(ctx context.Context, source *Checkpoint, target layouts.Layout) (*edited, error) {
	e, m, traits := o.Edits, &edited{Model: source.Model, base: source.baseConfig}, target.Traits()
	for _, glob := range e.Drop {
		if err := m.drop(glob, source); err != nil {
			return nil, err
		}
	}
	if !o.DryRun { // after the drops, since what is dropped need not be read
		proved, warnings, err := m.ProveCopies(ctx, o.Jobs)
		if err := m.become(proved, err); err != nil {
			return nil, err
		}
		source.Warnings = append(source.Warnings, warnings...)
	}
	if own := m.OwnCopies(); len(own) > 0 && !traits.Published && !traits.Plain {
		source.warnf("%s gives an MTP layer the main model's embedding and head, so its predictions change; its own (%s) wait in a side file, and return on export",
			target.Name(), strings.Join(own, ", "))
	}
	if !traits.Published {
		if err := m.become(m.Dequantised()); err != nil {
			return nil, err
		}
	}
	if err := m.editZeroExperts(e); err != nil {
		return nil, err
	}
	if e.DType != 0 {
		if err := m.cast(e.DType); err != nil {
			return nil, err
		}
	}
	if err := m.checkZeroExperts(target); err != nil {
		return nil, err
	}
	m.leaveQuantiserFiles(source)
	if !traits.Published {
		m.base = m.base.WithScaleFormatOf(source.baseConfig)
	}
	if m.Spec == nil || !traits.Published && !traits.Plain {
		return m, nil
	}
	if err := m.Require(); err != nil {
		return nil, err
	}
	described := *m.Model
	var err error
	if described.Config, err = configOf(m.Model, m.base); err != nil && source.configPath != "" {
		return nil, fmt.Errorf("%s: %w; give this model's own config with --config", source.configPath, err)
	} else if err != nil {
		return nil, err
	}
	if m.Model = &described; traits.Plain {
		err = m.become(m.Flatten())
	}
	return m, err
}

func (m *edited) become(next *model.Model, err error) error {
	if err == nil {
		m.Model, m.base = next, cmp.Or(next.Config, m.base)
	}
	return err
}

func (m *edited) cast(dtype tensor.DType) error {
	before := m.Model
	if err := m.become(m.Cast(dtype)); err != nil {
		return err
	}
	for name, value := range before.Values {
		// Quantised weights, which are stored under other names than the result's, decode to BF16.
		if after := m.Values[name]; after == nil && !dtype.Holds(tensor.BF16) || after != nil && !after.DType().Holds(value.DType()) {
			m.roundedTo = dtype
		}
	}
	// FP8 in blocks of another size keeps its names and its type, and is rounded all the same.
	if dtype == tensor.F8E4M3 && m.Model != before {
		m.roundedTo = dtype
	}
	m.notes = append(m.notes, "cast to "+dtype.String())
	return nil
}

// unchangedSuffix ends the note of an exact edit.
const unchangedSuffix = ", leaving the function unchanged"

func (m *edited) editZeroExperts(e Edits) error {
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
		note += unchangedSuffix
	} else {
		m.lossy = append(m.lossy, "the edit changes the model's function: "+change.Reason)
	}
	m.notes = append(m.notes, note)
	return m.become(next, nil)
}

// checkZeroExperts refuses zero experts where neither the target nor the model's family has them.
func (m *edited) checkZeroExperts(target layouts.Layout) error {
	traits := target.Traits()
	if m.Spec == nil || traits.ZeroExperts || !hasZeroExperts(m.Spec) {
		return nil
	}
	if _, err := configOf(m.Model, m.base); err == nil && (traits.Published || traits.Plain) {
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
