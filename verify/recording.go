package verify

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"

	"github.com/nlpodyssey/safetensors"

	"github.com/moeckpt/moeckpt/internal/atomicfile"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// recording is the inputs and outputs of a forward pass: the contents of an --expect or --dump file.
type recording struct {
	// ids holds sequences of one length, one after another. logits has a row for each id.
	ids    []int
	length int
	logits table
	moe    map[int]*moeRecord
	// streams has the residual stream after each layer, with a row for each id. It is optional.
	streams map[int]table
}

// moeRecord has a row for each token. The choice of experts is optional.
type moeRecord struct{ input, output, choice table }

// table is a row-major matrix on the host.
type table struct {
	values []float32
	cols   int
}

func (t table) rows() int { return len(t.values) / max(t.cols, 1) }

func (t table) row(i int) []float32 { return t.values[i*t.cols:][:t.cols] }

func (t table) block() tensor.Block {
	return kernels.FloatBlock(t.values, tensor.Shape{t.rows(), t.cols})
}

var layerRecordName = regexp.MustCompile(`^layers\.(\d{1,6})\.(?:moe\.(input|output|topk_ids)|residual)$`)

// openRecordings comes before any check, so that a slip in a path does not cost a long run.
func (r *run) openRecordings() (err error) {
	if r.Dump != "" {
		_, err = r.checkDump()
	}
	if err == nil && r.Expect != "" && r.runsForward() {
		r.expect, err = readRecording(r.Expect)
	}
	return err
}

// recordedIDs returns the input of the whole model, if that runs and the recording has one.
func (r *run) recordedIDs() []int {
	if r.expect == nil || !r.runs(CheckLogits) {
		return nil
	}
	return r.expect.ids
}

// recordedMoE has no rows if nothing is recorded for the layer.
func (r *run) recordedMoE(layer int) moeRecord {
	if r.expect == nil || r.expect.moe[layer] == nil {
		return moeRecord{}
	}
	return *r.expect.moe[layer]
}

func readRecording(path string) (*recording, error) {
	tensors, err := readTensors(path)
	if err != nil {
		return nil, err
	}
	rec := &recording{moe: map[int]*moeRecord{}, streams: map[int]table{}}
	for name, block := range tensors {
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
func (rec *recording) set(name string, block tensor.Block) error {
	match := layerRecordName.FindStringSubmatch(name)
	if match == nil && name != "input_ids" && name != "logits" {
		return nil
	}
	t, err := tableOf(block)
	switch {
	case err != nil:
		return err
	case name == "logits":
		rec.logits = t
	case name == "input_ids":
		rec.ids, rec.length = integers(t.values), t.cols
	default:
		layer, _ := strconv.Atoi(match[1]) // six digits always parse
		if match[2] == "" {
			rec.streams[layer] = t
			return nil
		}
		if rec.moe[layer] == nil {
			rec.moe[layer] = &moeRecord{}
		}
		*rec.moe[layer].parts()[match[2]] = t
	}
	return nil
}

func (m *moeRecord) parts() map[string]*table {
	return map[string]*table{"input": &m.input, "output": &m.output, "topk_ids": &m.choice}
}

func (rec *recording) check() error {
	switch {
	case len(rec.ids) != rec.logits.rows():
		return fmt.Errorf("input_ids has %d tokens and logits %d rows; want both, with a row for each token", len(rec.ids), rec.logits.rows())
	case len(rec.ids) == 0 && len(rec.moe) == 0:
		return errors.New("it has neither input_ids and logits, nor layers.L.moe.input and layers.L.moe.output")
	}
	for layer, m := range rec.moe {
		if m.input.cols == 0 || m.input.cols != m.output.cols || m.input.rows() != m.output.rows() {
			return fmt.Errorf("layers.%d.moe.input has shape %v and its output %v; want both, of one shape", layer, m.input.block().Shape, m.output.block().Shape)
		}
	}
	return nil
}

// tableOf reads numbers of any type, with a row for each index of all axes but the last.
func tableOf(block tensor.Block) (table, error) {
	if len(block.Shape) == 0 || block.Shape.Elements() == 0 {
		return table{}, fmt.Errorf("shape %v; want a row for each token", block.Shape)
	}
	t := table{cols: block.Shape[len(block.Shape)-1]}
	switch {
	case block.DType.IsFloat():
		t.values = kernels.Floats(block)
	case block.DType == tensor.I64:
		for word := range slices.Chunk(block.Data, 8) {
			t.values = append(t.values, float32(int64(binary.LittleEndian.Uint64(word))))
		}
	case block.DType == tensor.I32:
		for word := range slices.Chunk(block.Data, 4) {
			t.values = append(t.values, float32(int32(binary.LittleEndian.Uint32(word))))
		}
	default:
		return table{}, fmt.Errorf("dtype %v; want a float type, I32 or I64", block.DType)
	}
	return t, nil
}

// integers turns indices held as floats into ints. What is no index becomes -1.
func integers(values []float32) []int {
	ints := make([]int, len(values))
	for i, v := range values {
		ints[i] = -1
		if v >= 0 && v <= math.MaxInt32 {
			ints[i] = int(v)
		}
	}
	return ints
}

func floats(ints []int) []float32 {
	values := make([]float32, len(ints))
	for i, n := range ints {
		values[i] = float32(n)
	}
	return values
}

func (rec *recording) write(path string) error {
	tensors := map[string]tensor.Block{}
	if len(rec.ids) > 0 {
		var ids []byte
		for _, id := range rec.ids {
			ids = binary.LittleEndian.AppendUint64(ids, uint64(id))
		}
		sequences := len(rec.ids) / rec.length
		tensors["input_ids"] = tensor.BlockOf(ids, tensor.I64, tensor.Shape{sequences, rec.length})
		tensors["logits"] = kernels.FloatBlock(rec.logits.values, tensor.Shape{sequences, rec.length, rec.logits.cols})
	}
	for layer, m := range rec.moe {
		for name, t := range m.parts() {
			tensors[fmt.Sprintf("layers.%d.moe.%s", layer, name)] = t.block()
		}
	}
	for layer, stream := range rec.streams {
		tensors[fmt.Sprintf("layers.%d.residual", layer)] = stream.block()
	}
	return writeTensors(path, tensors)
}

// readTensors reads the whole of a small safetensors file.
func readTensors(path string) (map[string]tensor.Block, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	file, err := safetensors.Deserialize(data)
	if err != nil {
		return nil, fmt.Errorf("%s: not a safetensors file: %w", path, err)
	}
	tensors := map[string]tensor.Block{}
	for _, t := range file.Tensors() {
		var shape tensor.Shape
		for _, n := range t.TensorView.Shape() {
			shape = append(shape, int(n))
		}
		dtype, err := tensor.ParseDType(t.TensorView.DType().String())
		if err = errors.Join(err, shape.Check()); err != nil {
			return nil, fmt.Errorf("%s: %s: %w", path, t.Name, err)
		}
		tensors[t.Name] = tensor.BlockOf(t.TensorView.Data(), dtype, shape)
	}
	return tensors, nil
}

// writeTensors writes contiguous blocks.
func writeTensors(path string, tensors map[string]tensor.Block) error {
	views := map[string]safetensors.TensorView{}
	for name, block := range tensors {
		var shape []uint64
		for _, n := range block.Shape {
			shape = append(shape, uint64(n))
		}
		dtype, err := safetensors.ParseDType(block.DType.String())
		if err != nil {
			return err
		}
		if views[name], err = safetensors.NewTensorView(dtype, shape, block.Data); err != nil {
			return err
		}
	}
	return atomicfile.Write(path, func(w io.Writer) error { return safetensors.SerializeToWriter(views, nil, w) })
}
