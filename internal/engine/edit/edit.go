// Package edit applies the edits that were asked for, in order, and keeps an account of them.
package edit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// Options is moeckpt.Edits.
type Options struct {
	DType                  tensor.DType
	AddZeroExperts         int
	ZeroBias               *float64
	RemoveZeroExperts      bool
	Drop                   []string
	WeightsOnly            bool
	AllowLossy             bool
	WithOptimizer          bool
	MasterWeights          bool
	Quantize, QuantizeLike string
	Keep                   []string
	Adapters               []string
}

// Result is a model after its edits, with an account of them.
type Result struct {
	*model.Model
	// Base is the last config that described the model.
	Base    *model.Config
	Dropped []layouts.Omission
	Notes   []string
	// Lossy says how the function was changed, other than by rounding.
	Lossy []string
	// RoundedTo is the type of a cast that lost precision. F8E4M3 stands for any quantisation.
	RoundedTo tensor.DType
	// Matrices are those being quantised, and Unrounded is then the model before that.
	Matrices  []model.QuantisedMatrix
	Unrounded *model.Model
	// Merged is the source plus its adapters, if it was given any.
	Merged *model.Model

	quantiserFiles []layouts.Asset
}

// Check refuses options that contradict each other or the target.
func (e Options) Check(target layouts.Layout) error {
	switch {
	case e.AddZeroExperts < 0:
		return fmt.Errorf("--add-zero-experts %d: want a positive number", e.AddZeroExperts)
	case e.AddZeroExperts > 0 && e.RemoveZeroExperts:
		return errors.New("--add-zero-experts and --remove-zero-experts exclude each other")
	case e.ZeroBias != nil && e.AddZeroExperts == 0:
		return errors.New("--zero-bias needs --add-zero-experts")
	case e.DType != 0 && e.DType != tensor.F8E4M3 && e.DType != tensor.BF16 && e.DType != tensor.F16 && e.DType != tensor.F32:
		return fmt.Errorf("--dtype %v: valid: bf16 f16 f32 fp8", e.DType)
	}
	return e.checkQuantising(target)
}

// ChangeWeights reports whether any option asks for other weights than the source's.
func (e Options) ChangeWeights() bool {
	e.WeightsOnly, e.WithOptimizer, e.AllowLossy = false, false, false
	for _, value := range reflect.ValueOf(e).Fields() {
		if !value.IsZero() && (value.Kind() != reflect.Slice || value.Len() > 0) {
			return true
		}
	}
	return false
}

// Apply edits a source for a target, which is handed the model in the form that its traits ask for.
// Only a dry run reads no large tensor.
func (e Options) Apply(ctx context.Context, src *source.Checkpoint, target layouts.Layout, dryRun bool, jobs int, memory int64) (*Result, error) {
	m, traits := &Result{Model: src.Model, Base: src.BaseConfig}, target.Traits()
	for _, glob := range e.Drop {
		if err := m.drop(glob, src); err != nil {
			return nil, err
		}
	}
	if !dryRun { // after the drops, since what is dropped need not be read
		proved, warnings, err := m.ProveCopies(ctx, jobs)
		if err := m.become(proved, err); err != nil {
			return nil, err
		}
		src.Warnings = append(src.Warnings, warnings...)
	}
	if len(e.Adapters) > 0 {
		if err := m.merge(ctx, e, src, target, jobs, memory); err != nil {
			return nil, err
		}
	}
	if own := m.OwnCopies(); len(own) > 0 && !traits.Published && !traits.Plain {
		src.Warnf("%s gives an MTP layer the main model's embedding and head, so its predictions change; its own (%s) wait in a side file, and return on export",
			target.Name(), strings.Join(own, ", "))
	}
	if !traits.Published {
		if err := m.become(m.Dequantised()); err != nil {
			return nil, err
		}
	}
	if traits.Published && e.DType == 0 {
		m.widen(src.PublishedInF32)
	}
	if err := m.editZeroExperts(e); err != nil {
		return nil, err
	}
	if e.DType != 0 && e.DType != tensor.F8E4M3 {
		if err := m.cast(e.DType); err != nil {
			return nil, err
		}
	}
	if e.quantiser() != "" {
		if err := m.quantise(ctx, e, src, target); err != nil {
			return nil, err
		}
	}
	if err := m.checkZeroExperts(target); err != nil {
		return nil, err
	}
	m.dropStaleQuantiserFiles(src)
	m.accountForCalibration(src.Model)
	if !traits.Published {
		m.Base = m.Base.WithScaleFormatOf(src.BaseConfig)
	}
	if m.Spec == nil || !traits.Published && !traits.Plain {
		return m, nil
	}
	if err := m.describe(src); err != nil {
		return nil, err
	}
	if traits.Plain {
		return m, m.become(m.Flatten())
	}
	return m, nil
}

// describe gives the model the config with which it is exported.
func (m *Result) describe(src *source.Checkpoint) error {
	if err := m.Require(); err != nil {
		return err
	}
	config, err := source.ConfigOf(m.Model, m.Base)
	if err != nil && src.ConfigPath != "" {
		return fmt.Errorf("%s: %w; give this model's own config with --config", src.ConfigPath, err)
	} else if err != nil {
		return err
	}
	if src.BaseConfig == nil {
		if others := config.OtherFamilies(); len(others) > 0 {
			src.Warnf("the export is of the family %s, but others fit the checkpoint and compute the same (%s); --config with the original model chooses",
				config.Family(), strings.Join(others, ", "))
		}
	}
	described := *m.Model
	described.Config = config
	m.Model = &described
	return nil
}

// become takes the result of an edit as the model, unless the edit failed.
func (m *Result) become(next *model.Model, err error) error {
	if err == nil {
		m.Model, m.Base = next, cmp.Or(next.Config, m.Base)
	}
	return err
}
