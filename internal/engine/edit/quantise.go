package edit

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// quantiser returns the flag that asks for quantised weights, if any does.
func (e Options) quantiser() string {
	switch {
	case e.QuantizeLike != "":
		return "--quantize-like"
	case e.Quantize != "":
		return "--quantize " + e.Quantize
	case e.DType == tensor.F8E4M3:
		return "--dtype fp8"
	}
	return ""
}

func (e Options) checkQuantising(target layouts.Layout) error {
	if _, err := schemes.RecipeOf(e.Quantize); err != nil && e.Quantize != "" {
		return err
	}
	switch flag := e.quantiser(); {
	case e.Quantize != "" && e.QuantizeLike != "":
		return errors.New("--quantize and --quantize-like exclude each other")
	case e.DType == tensor.F8E4M3 && (e.QuantizeLike != "" || e.Quantize != "" && e.Quantize != "fp8"):
		return fmt.Errorf("--dtype fp8 and %s exclude each other", flag)
	case flag == "" && len(e.Keep) > 0:
		return errors.New("--keep needs --quantize or --quantize-like")
	case flag != "" && !target.Traits().Published:
		return fmt.Errorf("%s is for serving, and %s holds no scales; use --to hf or --to hf-fused", flag, target.Name())
	}
	return nil
}

func (m *Result) quantise(ctx context.Context, e Options, src *source.Checkpoint, target layouts.Layout) (err error) {
	var q *model.QuantisedModel
	note := "cast to " + tensor.F8E4M3.String()
	switch {
	case e.QuantizeLike != "":
		note = "quantised like " + e.QuantizeLike
		if q, err = m.quantiseLike(ctx, e, src); err != nil {
			return fmt.Errorf("--quantize-like %s: %w", e.QuantizeLike, err)
		}
	case e.Quantize != "":
		note = "quantised to " + e.Quantize
		q, err = m.Quantise(e.Quantize, e.Keep)
	default:
		q, err = m.Quantise("fp8", e.Keep)
	}
	if err != nil {
		return err
	}
	if q.SplitsExperts && target == hf.Fused {
		return fmt.Errorf("--keep takes only some of a layer's routed experts, which %s stacks; keep all of them, or use --to hf", target.Name())
	}
	if len(q.Matrices) > 0 {
		m.Unrounded, m.Matrices, m.RoundedTo = m.Model, q.Matrices, tensor.F8E4M3
	}
	m.Notes, src.Warnings = append(m.Notes, note), append(src.Warnings, q.Warnings...)
	return m.become(q.Model, nil)
}

func (m *Result) quantiseLike(ctx context.Context, e Options, src *source.Checkpoint) (*model.QuantisedModel, error) {
	release, err := src.OpenBeside(ctx, e.QuantizeLike)
	if err != nil {
		return nil, err
	}
	for _, asset := range release.Assets {
		// Servers read ModelOpt's file, which would not tell them of more modules that are kept.
		if asset.Path == hf.ModelOptFile && len(e.Keep) == 0 {
			m.quantiserFiles = append(m.quantiserFiles, asset)
		}
	}
	return m.QuantiseLike(release.Model, e.Keep)
}

// accountForCalibration lists the scales of activations that went with the source's quantisation.
func (m *Result) accountForCalibration(src *model.Model) {
	dropped := map[string]bool{}
	for _, omitted := range m.Dropped {
		dropped[omitted.Name] = true
	}
	for _, name := range slices.DeleteFunc(slices.Clone(src.Carried), func(name string) bool { return !schemes.IsCalibration(name) }) {
		if m.Values[name] == nil && !dropped[name] {
			m.Dropped = append(m.Dropped, layouts.Omission{Rule: "calibrated scale of a quantised model", Name: name, Bytes: sizeOf(src.Values[name])})
		}
	}
}

// dropStaleQuantiserFiles takes a quantiser's files out of the assets, unless they came with these very
// weights and still describe them. A server would believe them over the weights.
func (m *Result) dropStaleQuantiserFiles(src *source.Checkpoint) {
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
