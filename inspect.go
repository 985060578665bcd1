package moeckpt

import (
	"context"
	"errors"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// Inspection is what a checkpoint's headers say.
type Inspection struct {
	Description
	// Architecture is nil if the family is unknown.
	Architecture *Architecture `json:"architecture,omitempty"`
	// Adapter is set if this is no model but a LoRA adapter. Layout is then "lora".
	Adapter *Adapter `json:"adapter,omitempty"`
	// SavedBy names the trainer, where the layout has several and can tell.
	SavedBy string `json:"saved_by,omitempty"`
	// Iteration counts the training steps behind the checkpoint, if it records any.
	Iteration int `json:"iteration,omitempty"`
	// Optimizer is nil if the checkpoint holds no training state that its layout knows.
	Optimizer *Optimizer `json:"optimizer,omitempty"`
	// Parameters counts logical weights: no replicas, padding or scales.
	Parameters int64 `json:"parameters"`
	// DTypes gives the bytes stored in each type, replicas included.
	DTypes map[tensor.DType]int64 `json:"dtypes"`
	// Files lists the files that hold weights, and Bytes is their total.
	Files []FileSize `json:"files"`
	Bytes int64      `json:"bytes"`
	// TotalBytes also counts the files beside them, such as the optimizer's.
	TotalBytes int64              `json:"total_bytes"`
	Tensors    []StoredTensor     `json:"tensors,omitempty"`
	Carried    []string           `json:"carried"`
	Omitted    []layouts.Omission `json:"omitted"`
	Assets     []string           `json:"assets"`
	// Problems lists what is doubtful or missing but did not stop the checkpoint from opening.
	Problems []string `json:"problems"`
	// GPUs and Grids are set by FitGPUs.
	GPUs  int            `json:"gpus,omitempty"`
	Grids []megatron.Fit `json:"grids,omitzero"`

	model *model.Model
}

// FitGPUs sets Grids to those on which Megatron can train the model with that many GPUs, the smallest first.
func (in *Inspection) FitGPUs(gpus int) (err error) {
	if in.Adapter != nil {
		return errors.New("--gpus needs a model, and " + in.Path + " is a LoRA adapter; inspect its base")
	} else if in.model == nil {
		return errors.New("FitGPUs needs an Inspection that Inspect returned")
	}
	in.GPUs = gpus
	in.Grids, err = megatron.Fits(in.model, gpus)
	return err
}

// StoredTensor is a tensor as a file holds it.
type StoredTensor struct {
	File string `json:"file"`
	tensor.Info
}

// Architecture sums up a model.Spec.
type Architecture struct {
	Layers      int `json:"layers"`
	MoELayers   int `json:"moe_layers"`
	MTPLayers   int `json:"mtp_layers"`
	Hidden      int `json:"hidden"`
	Vocab       int `json:"vocab"`
	Experts     int `json:"experts"`
	ZeroExperts int `json:"zero_experts"`
	TopK        int `json:"top_k"`
	// ActiveParameters counts those that one token uses, at most.
	ActiveParameters int64 `json:"active_parameters"`
	// BytesPerRank is about what a rank of the checkpoint's grid holds.
	BytesPerRank int64 `json:"bytes_per_rank"`
	// The sizes that divide the model. A layout may ask more of their combination.
	ValidTP  []int `json:"valid_tp"`
	ValidEP  []int `json:"valid_ep"`
	ValidETP []int `json:"valid_etp"`
}

// Inspect describes a checkpoint or an adapter from its headers.
func Inspect(ctx context.Context, path string, o OpenOptions) (*Inspection, error) {
	c, err := source.Open(ctx, path, source.Options(o))
	if errors.Is(err, lora.ErrAdapter) {
		return inspectAdapter(ctx, path)
	} else if err != nil {
		return nil, err
	}
	defer c.Close()
	m, err := c.Model.Dequantised()
	if err != nil {
		m = c.Model // It is still worth describing, though its scales count as parameters.
	}
	in := &Inspection{
		Description: describe(c), SavedBy: c.SavedBy, Iteration: c.Iteration, model: m, Optimizer: optimizerOf(c.Optimizer), DTypes: map[tensor.DType]int64{},
		Carried: []string{}, Omitted: orEmpty(c.Omitted), Assets: []string{}, Problems: c.Problems(),
	}
	for _, value := range m.Values {
		in.Parameters += int64(value.Shape().Elements())
	}
	if m.Spec != nil {
		in.Architecture, in.Carried = architectureOf(m, c.Grid), orEmpty(m.Carried)
	}
	in.addStored(c.Tensors)
	for _, asset := range c.Assets {
		in.Assets = append(in.Assets, asset.Path)
	}
	in.TotalBytes = max(in.Bytes, c.SavedBytes())
	return in, nil
}

func (in *Inspection) addStored(views []tensor.View) {
	seen := map[tensor.File]bool{}
	for _, view := range views {
		name := strings.TrimPrefix(view.File.Name(), in.Path+"/")
		in.DTypes[view.DType] += view.Size()
		in.Tensors = append(in.Tensors, StoredTensor{name, view.Info})
		if !seen[view.File] {
			seen[view.File] = true
			in.Files, in.Bytes = append(in.Files, FileSize{name, view.File.Size()}), in.Bytes+view.File.Size()
		}
	}
}

func architectureOf(m *model.Model, grid layouts.Grid) *Architecture {
	spec := m.Spec
	a := &Architecture{Layers: len(spec.Layers), MTPLayers: len(spec.MTP), Hidden: spec.Hidden, Vocab: spec.Vocab}
	var splits model.Splits
	for _, layer := range spec.Layers {
		splits = splits.And(layer.Splits())
		if moe := layer.MoE; moe.Experts > 0 {
			a.MoELayers++
			a.Experts, a.ZeroExperts, a.TopK = moe.Experts, moe.ZeroExperts, moe.Router.TopK
		}
	}
	a.ValidTP, a.ValidEP, a.ValidETP = layouts.Divisors(splits.TP), layouts.Divisors(max(splits.EP, 1)), layouts.Divisors(max(splits.ETP, 1))

	for p := range spec.Params() {
		shape, ranks := spec.Shape(p), max(grid.PP, 1)
		if p.Role.OfExpert() {
			ranks *= max(grid.EP, 1) * max(grid.ETP, 1)
		} else if len(shape) > 1 {
			ranks *= max(grid.TP, 1)
		}
		if value := m.Values[p.String()]; value != nil {
			a.BytesPerRank += tensor.Info{DType: value.DType(), Shape: shape}.Size() / int64(ranks)
		}
		if p.Layer < len(spec.Layers) && (!p.Role.OfExpert() || p.Expert < spec.Layers[p.Layer].MoE.Router.TopK) {
			a.ActiveParameters += int64(shape.Elements())
		}
	}
	return a
}
