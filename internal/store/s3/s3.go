// Package s3 is the store of S3 and of the services that speak its protocol: s3://BUCKET/PREFIX.
// The SDK is slow to compile, so only the root package imports this one.
package s3

import (
	"bytes"
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
	"github.com/moeckpt/moeckpt/internal/workers"
)

// Store is a store.Remote. It reads the SDK's settings when it is first used.
type Store struct {
	Retrier web.Retrier
	// PartBytes, if set, stands in for the least size of a part that S3 allows.
	PartBytes int64

	mu       sync.Mutex
	client   *sdk.Client
	regional map[string]*sdk.Client // by bucket, where that is in another region
	cache    listingCache
	// views holds the outputs that are being verified, each with its staging's DataDir.
	views sync.Map
}

// An object is what a listing or a HEAD says of a key, or a listing of a prefix.
type object struct {
	store.Entry
	etag string
}

// version leaves the time out, since services round it differently in a listing and in a HEAD.
func (o object) version() store.Version {
	return store.Version{Size: o.Bytes, Tag: o.Path + " " + strings.Trim(o.etag, `"`)}
}

// Pin implements store.Remote. It finds out early if the bucket cannot be reached.
func (s *Store) Pin(path string) (string, error) {
	if _, err := s.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return path, err
	}
	return path, nil
}

// Version implements store.Store.
func (s *Store) Version(path string) (store.Version, error) {
	found, _, err := s.head(s.objectPath(path))
	return found.version(), err
}

// head also returns the token of the run that wrote the object, if any.
func (s *Store) head(path string) (found object, token string, err error) {
	if _, key := split(path); key == "" {
		return found, "", fmt.Errorf("%s is not a regular file", path)
	}
	err = s.do(path, func(r request) error {
		out, err := r.HeadObject(r.ctx, &sdk.HeadObjectInput{Bucket: r.bucket, Key: r.key})
		if err == nil {
			found, token = object{store.Entry{Path: path, Bytes: aws.ToInt64(out.ContentLength)}, aws.ToString(out.ETag)}, out.Metadata[tokenKey]
		}
		return err
	})
	return found, token, err
}

// Open implements store.Store. Each range is asked for on condition that the object is still that version.
func (s *Store) Open(path string, version store.Version) (store.Reader, error) {
	path, etag := s.objectPath(path), version.Tag[strings.LastIndexByte(version.Tag, ' ')+1:]
	get := func(byteRange string) (web.Answer, error) {
		var out *sdk.GetObjectOutput
		err := s.once(path, func(r request) (err error) {
			out, err = r.GetObject(r.ctx, &sdk.GetObjectInput{Bucket: r.bucket, Key: r.key, Range: &byteRange, IfMatch: new(`"` + etag + `"`)})
			return err
		})
		if errors.Is(err, errCondition) || errors.Is(err, fs.ErrNotExist) {
			return web.Answer{}, web.Changed(path)
		} else if err != nil {
			return web.Answer{}, err
		} else if out.ETag != nil && strings.Trim(*out.ETag, `"`) != etag { // The service ignores the condition.
			out.Body.Close()
			return web.Answer{}, web.Changed(path)
		}
		return web.Answer{Body: out.Body, ContentRange: aws.ToString(out.ContentRange), ContentLength: aws.ToInt64(out.ContentLength)}, nil
	}
	return &web.File{Path: path, Size: version.Size, Retrier: &s.Retrier, Get: get}, nil
}

// ReadFile implements store.Store.
func (s *Store) ReadFile(path string, limit int64) ([]byte, error) {
	data, _, err := s.get(s.objectPath(path), limit)
	return data, err
}

func (s *Store) get(path string, limit int64) (data []byte, out *sdk.GetObjectOutput, err error) {
	err = s.do(path, func(r request) (err error) {
		if out, err = r.GetObject(r.ctx, &sdk.GetObjectInput{Bucket: r.bucket, Key: r.key}); err != nil {
			return err
		}
		defer out.Body.Close()
		if data, err = io.ReadAll(io.LimitReader(out.Body, limit)); err != nil {
			return web.Again(fmt.Errorf("the answer was cut short: %w", err))
		}
		return nil
	})
	return data, out, err
}

// WriteFile implements store.Store.
func (s *Store) WriteFile(path string, write func(io.Writer) error) error {
	var data bytes.Buffer
	if err := write(&data); err != nil {
		return err
	}
	_, err := s.put(path, data.Bytes(), sdk.PutObjectInput{})
	return err
}

// put writes an object, with the conditions and metadata of in.
func (s *Store) put(path string, data []byte, in sdk.PutObjectInput) (etag *string, err error) {
	defer s.cache.forget()
	in.ContentMD5 = contentMD5(data)
	err = s.do(path, func(r request) error {
		in.Bucket, in.Key, in.Body = r.bucket, r.key, bytes.NewReader(data)
		out, err := r.PutObject(r.ctx, &in)
		if err == nil {
			etag = out.ETag
		}
		return err
	})
	return etag, err
}

func contentMD5(data []byte) *string {
	sum := md5.Sum(data)
	return new(base64.StdEncoding.EncodeToString(sum[:]))
}

// remove deletes objects, of which any may be absent.
func (s *Store) remove(paths ...string) error {
	defer s.cache.forget()
	return each(paths, func(path string) error { return unlessMissing(s.do(path, request.remove)) })
}

func (r request) remove() error {
	_, err := r.DeleteObject(r.ctx, &sdk.DeleteObjectInput{Bucket: r.bucket, Key: r.key})
	return err
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func each[T any](items []T, do func(T) error) error {
	return workers.Each(context.Background(), store.InFlight, len(items), func(i int) error { return do(items[i]) })
}
