// Package formats owns what the container formats below it share: the Image of a file to be
// written. Each container turns headers into tensor.Views, and a list of tensors into an Image.
// None knows of models or parallelism.
package formats

// Image is the complete layout of a file before any tensor's bytes are known.
type Image struct {
	Size int64
	// Offsets says where each tensor's contiguous bytes go, in the order in which they were listed.
	Offsets []int64
	// Frame returns every byte of the file that is not tensor data, padding included, given the
	// CRC-32 (IEEE) of each tensor. The patches and the tensors tile the file exactly.
	Frame func(crcs []uint32) []Patch
}

// Patch is a run of bytes at an offset in a file.
type Patch struct {
	Offset int64
	Data   []byte
}

// Plain returns the image of a file that holds data and no tensors.
func Plain(data []byte) Image {
	return Image{Size: int64(len(data)), Frame: func([]uint32) []Patch { return []Patch{{Data: data}} }}
}
