// Package recording reads and writes the files of --expect and --dump.
package recording

import (
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// Recording is the inputs and outputs of a forward pass.
type Recording struct {
	// Path is where it was read from.
	Path string
	// IDs holds sequences of one Length, one after another. Logits has a row for each id.
	IDs    []int
	Length int
	Logits Table
	// MTPLogits has the first MTP layer's, for all but the last token of each sequence. It is optional.
	MTPLogits Table
	MoE       map[int]*MoE
	// Streams has the residual stream after each layer, with a row for each id. It is optional.
	Streams map[int]Table
	// Keys has the keys that each indexer chose for each id, numbered within its sequence. It is optional.
	Keys map[int]Table
}

// MoE has a row for each token that went through one block. The choice of experts is optional.
type MoE struct{ Input, Output, Choice Table }

// New returns a recording with nothing in it.
func New() *Recording {
	return &Recording{MoE: map[int]*MoE{}, Streams: map[int]Table{}, Keys: map[int]Table{}}
}

var layerRecordName = regexp.MustCompile(`^layers\.(\d{1,6})\.(?:moe\.(input|router_input|output|topk_ids)|residual|indexer\.topk)$`)

// Read reads a recording, and checks that its tensors fit one another.
func Read(path string) (*Recording, error) {
	tensors, err := ReadTensors(path)
	if err != nil {
		return nil, err
	}
	rec := New()
	rec.Path = path
	for name, block := range tensors {
		// Where the router reads the stream before the experts' norm, that is the block's input.
		if layer, isInput := strings.CutSuffix(name, ".moe.input"); isInput && tensors[layer+".moe.router_input"].Shape != nil {
			continue
		}
		if err := rec.set(name, block); err != nil {
			return nil, fmt.Errorf("%s: %s: %w", path, name, err)
		}
	}
	if err := rec.check(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return rec, nil
}

// set takes in a tensor, unless its name means nothing here.
func (rec *Recording) set(name string, block tensor.Block) error {
	match := layerRecordName.FindStringSubmatch(name)
	if match == nil && name != "input_ids" && name != "logits" && name != "mtp.logits" {
		return nil
	}
	t, err := TableOf(block)
	switch {
	case err != nil:
		return err
	case name == "logits":
		rec.Logits = t
	case name == "mtp.logits":
		rec.MTPLogits = t
	case name == "input_ids":
		rec.IDs, rec.Length = Integers(t.Values), t.Cols
	default:
		layer, _ := strconv.Atoi(match[1]) // six digits always parse
		if strings.HasSuffix(name, ".indexer.topk") {
			rec.Keys[layer] = t
			return nil
		}
		if match[2] == "" {
			rec.Streams[layer] = t
			return nil
		}
		if rec.MoE[layer] == nil {
			rec.MoE[layer] = &MoE{}
		}
		*rec.MoE[layer].parts()[strings.TrimPrefix(match[2], "router_")] = t
	}
	return nil
}

func (m *MoE) parts() map[string]*Table {
	return map[string]*Table{"input": &m.Input, "output": &m.Output, "topk_ids": &m.Choice}
}

func (rec *Recording) check() error {
	switch {
	case len(rec.IDs) != rec.Logits.Rows():
		return fmt.Errorf("input_ids has %d tokens and logits %d rows; want both, with a row for each token", len(rec.IDs), rec.Logits.Rows())
	case rec.MTPLogits.Cols > 0 && rec.MTPLogits.Rows() != len(rec.IDs)-len(rec.IDs)/max(rec.Length, 1):
		return fmt.Errorf("input_ids has %d tokens and mtp.logits %d rows; want a row for each token but the last of a sequence", len(rec.IDs), rec.MTPLogits.Rows())
	case len(rec.IDs) == 0 && len(rec.MoE) == 0:
		return errors.New("it has neither input_ids and logits, nor layers.L.moe.input and layers.L.moe.output")
	}
	for layer, m := range rec.MoE {
		if m.Input.Cols == 0 || m.Input.Cols != m.Output.Cols || m.Input.Rows() != m.Output.Rows() {
			return fmt.Errorf("layers.%d.moe.input has shape %v and its output %v; want both, of one shape", layer, m.Input.block().Shape, m.Output.block().Shape)
		}
	}
	return nil
}

// Write replaces the file at path atomically.
func (rec *Recording) Write(path string) error {
	tensors := map[string]tensor.Block{}
	if len(rec.IDs) > 0 {
		var ids []byte
		for _, id := range rec.IDs {
			ids = binary.LittleEndian.AppendUint64(ids, uint64(id))
		}
		sequences := len(rec.IDs) / rec.Length
		tensors["input_ids"] = tensor.BlockOf(ids, tensor.I64, tensor.Shape{sequences, rec.Length})
		tensors["logits"] = kernels.FloatBlock(rec.Logits.Values, tensor.Shape{sequences, rec.Length, rec.Logits.Cols})
		if mtp := rec.MTPLogits; mtp.Cols > 0 {
			tensors["mtp.logits"] = kernels.FloatBlock(mtp.Values, tensor.Shape{sequences, rec.Length - 1, mtp.Cols})
		}
	}
	for layer, m := range rec.MoE {
		for name, t := range m.parts() {
			tensors[fmt.Sprintf("layers.%d.moe.%s", layer, name)] = t.block()
		}
	}
	for layer, keys := range rec.Keys {
		tensors[fmt.Sprintf("layers.%d.indexer.topk", layer)] = keys.block()
	}
	for layer, stream := range rec.Streams {
		tensors[fmt.Sprintf("layers.%d.residual", layer)] = stream.block()
	}
	return writeTensors(path, tensors)
}
