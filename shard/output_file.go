package shard

import (
	"fmt"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/tensor"
)

// File is a file to be written.
type File struct {
	Path    string // relative, with slashes
	Tensors []Tensor
	// Image has one offset for each of Tensors.
	Image formats.Image
}

// Tensor is a contiguous tensor to be written.
type Tensor struct {
	tensor.Info
	Expr Expr
}

// Tensors works out the shape and type in which each placement is written.
func (vs Values) Tensors(placements []Placement) ([]Tensor, error) {
	tensors := make([]Tensor, len(placements))
	for i, p := range placements {
		dtype, err := vs.DType(p.Expr)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", p.Name, err)
		}
		if p.DType != 0 {
			dtype = p.DType
		}
		tensors[i] = Tensor{tensor.Info{Name: p.Name, DType: dtype, Shape: p.Expr.shape}, p.Expr}
	}
	return tensors, nil
}

// Infos returns what a container needs to know of tensors.
func Infos(tensors []Tensor) []tensor.Info {
	infos := make([]tensor.Info, len(tensors))
	for i, t := range tensors {
		infos[i] = t.Info
	}
	return infos
}

// File returns the file that holds the placements, in the container that image lays out.
func (vs Values) File(path string, placements []Placement, image func([]tensor.Info) (formats.Image, error)) (File, error) {
	file := File{Path: path}
	var err error
	if file.Tensors, err = vs.Tensors(placements); err == nil {
		file.Image, err = image(Infos(file.Tensors))
	}
	if err != nil {
		return File{}, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

// TextFile returns a file with the given contents and no tensors.
func TextFile(path string, data []byte) File { return File{Path: path, Image: formats.Plain(data)} }

// CopiedFile returns a file that is a streamed copy of source.
func CopiedFile(path string, source tensor.File) File {
	info := tensor.Info{Name: "contents", DType: tensor.U8, Shape: tensor.Shape{int(source.Size())}}
	contents := &param{name: source.Name(), shape: info.Shape, literal: StoredView(tensor.View{Info: info, File: source, Strides: []int{1}})}
	return File{
		Path:    path,
		Tensors: []Tensor{{info, Expr{shape: info.Shape, node: contents}}},
		Image:   formats.Image{Size: source.Size(), Offsets: []int64{0}, Frame: func([]uint32) []formats.Patch { return nil }},
	}
}
